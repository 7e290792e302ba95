"""Fitting a scenario to its miniature, and telling what only a miniature would refuse."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from vrepro.scenario.schema import AUTO, Miniature, Scenario
from vrepro.steps.base import Action
from vrepro.steps.eval import Eval
from vrepro.steps.requests import Traffic
from vrepro.syntax.flags import PARALLEL_SIZES, as_mapping, long_name, whole_number
from vrepro.syntax.yaml_text import Mapping
from vrepro_backends.miniature.config import (
    DRAFT_KEYS,
    EXPERT_KEYS,
    LONGEST_CONTEXT,
    Config,
    first_of,
    overridden,
    towers,
)

TENSOR_PARALLEL = "tensor-parallel-size"
NEED_THE_REAL_MODEL = ("accuracy", "kv_cache_tokens", "kv_cache_gib", "weights_gib")
_BYTES_OF_A_QUESTION = 1000  # with its answer; few of GSM8K's are longer
_NO_SUCH_FILES = "the miniature has files of its own"
_NO_MARKERS = "the miniature's tokenizer makes one token of each byte, and knows no markers"
_ONE_NODE = "the miniature's ranks are processes of one server"
LEFT_OUT = {
    **dict.fromkeys(("revision", "code-revision", "hf-config-path", "generation-config"), _NO_SUCH_FILES),
    **dict.fromkeys(("load-format", "model-loader-extra-config", "config-format"), _NO_SUCH_FILES),
    **dict.fromkeys(("tokenizer", "tokenizer-revision", "tokenizer-mode", "chat-template"), _NO_MARKERS),
    **dict.fromkeys(("reasoning-parser", "tool-call-parser", "enable-auto-tool-choice"), _NO_MARKERS),
    **dict.fromkeys(("distributed-executor-backend", "nnodes", "node-rank", "api-server-count"), _ONE_NODE),
    **{f"data-parallel-{name}": _ONE_NODE for name in ("size-local", "rank", "start-rank", "backend")},
    **{f"data-parallel-{name}": _ONE_NODE for name in ("address", "external-lb", "hybrid-lb")},
}


def real_model_settings(top_level: Mapping, document: Mapping, settings: Sequence[str]) -> Iterator[str]:
    """What `mini/auto` takes from the scenario's top level, as more `--set` settings."""
    model, flags, expect = (top_level.get(key) for key in ("model", "flags", "expect"))
    if document.get("model") != AUTO or model == AUTO:
        return
    if isinstance(model, str) and not document.get("hf_config"):
        yield f"hf_config={json.dumps(model, ensure_ascii=False)}"
    keys = (setting.partition("=")[0].partition(".") for setting in settings)
    is_set = any(section == "flags" and long_name(name) == TENSOR_PARALLEL for section, _, name in keys)
    ranks = whole_number(flags.get(TENSOR_PARALLEL)) if isinstance(flags, Mapping) else None
    if ranks and not is_set and "real_ranks" not in as_mapping(document.get("miniature")):
        yield f"miniature.real_ranks={ranks}"
    for name in NEED_THE_REAL_MODEL:
        if (
            name in as_mapping(expect)
            and as_mapping(document.get("expect")).get(name) == as_mapping(expect)[name]
        ):
            yield f"expect.{name}=null"


def _ranks(flags: dict[str, Any], miniature: Miniature) -> Iterator[tuple[str, int, int]]:
    """Each parallel size that has to fall: its flag, its value, and what it falls to."""
    room, tensor_ranks = miniature.max_ranks, 1
    for name in PARALLEL_SIZES:
        asked = whole_number(flags.get(name)) or 1
        most = min(room, miniature.real_ranks or room) if name == TENSOR_PARALLEL else room
        size = max(size for size in range(1, most + 1) if asked % size == 0)
        room, tensor_ranks = room // size, size if name == TENSOR_PARALLEL else tensor_ranks
        yield from [(name, asked, size)] if size < asked else []
    if (asked := whole_number(flags.get("decode-context-parallel-size")) or 1) > tensor_ranks:
        yield "decode-context-parallel-size", asked, tensor_ranks


def fitted(scenario: Scenario) -> tuple[Scenario, list[str]]:
    """With flags that `mini/auto` can take, and a sentence for each that changed."""
    if not (scenario.model == AUTO and scenario.miniature.shrink and not scenario.dry):
        return scenario, []
    flags, miniature = dict(scenario.flags), scenario.miniature
    notes = [f"--{name} was left out: {LEFT_OUT[name]}." for name in flags if name in LEFT_OUT]
    flags = {name: value for name, value in flags.items() if name not in LEFT_OUT}
    real_ranks = miniature.real_ranks or whole_number(flags.get(TENSOR_PARALLEL)) or 1
    for name, asked, size in list(_ranks(flags, miniature)):
        flags[name] = size
        kept = ", each with the heads of a real rank" if name == TENSOR_PARALLEL else ""
        notes.append(f"--{name} was {size} for {asked}{kept}; 'miniature.max_ranks' allows more.")
    if (whole_number(flags.get("max-model-len")) or 0) > LONGEST_CONTEXT:
        notes.append(f"--max-model-len was the miniature's longest for {flags.pop('max-model-len')}.")
    speculation = as_mapping(flags.get("speculative-config"))
    if speculation.get("model") == scenario.hf_config:
        flags["speculative-config"] = {key: speculation[key] for key in speculation if key != "model"}
    elif "/" in str(speculation.get("model")):
        del flags["speculative-config"]
        notes.append(f"Speculation was off: there is no miniature of the draft model {speculation['model']}.")
    overrides = miniature.overrides | as_mapping(flags.pop("hf-overrides", None))
    miniature = miniature.model_copy(update={"real_ranks": real_ranks, "overrides": overrides})
    return scenario.model_copy(update={"flags": flags, "miniature": miniature}), notes


def _text_bytes(action: Action) -> int:
    """The most that one of the step's requests holds, if it sends text."""
    match action:
        case Traffic(prompt=str(prompt)):
            return len(prompt.encode()) + action.output_tokens.max
        case Eval(fewshot=examples):
            return _BYTES_OF_A_QUESTION * (1 + (5 if examples is None else examples))
    return 0


def misfits(scenario: Scenario, config: Config, *, counts_bytes: bool) -> dict[str, str]:
    """What the scenario asks that a model with this config lacks. Each value completes "the miniature".

    `counts_bytes` says that the model's tokenizer makes a token of each byte.
    """
    flags, found = scenario.flags, {}
    config = overridden(config, as_mapping(flags.get("hf-overrides")))
    context, vocabulary = first_of(config, "max_position_embeddings"), first_of(config, "vocab_size")
    ranks = whole_number(flags.get(TENSOR_PARALLEL)) or 1
    if (heads := first_of(config, "num_attention_heads")) % ranks:
        found["heads"] = f"has {heads} heads, which do not split over {ranks} ranks"
    if not first_of(config, *EXPERT_KEYS) and (
        flags.get("enable-expert-parallel") or flags.get("enable-eplb")
    ):
        found["experts"] = "has no experts to spread over ranks"
    if "mtp" in str(as_mapping(flags.get("speculative-config")).get("method")) and not (
        first_of(config, *DRAFT_KEYS) or scenario.model == AUTO
    ):
        found["drafts"] = "has no MTP layer"
    allows_longer = scenario.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() in ("1", "true")
    if context and (whole_number(flags.get("max-model-len")) or 0) > context and not allows_longer:
        found["context"] = f"takes {context:,} tokens, fewer than --max-model-len"
    for name, step in scenario.named_steps.items():
        if counts_bytes and 0 < (
            longest := whole_number(flags.get("max-model-len")) or context
        ) < _text_bytes(step.action):
            found["text"] = f"makes a token of each byte, so the step {name} needs over {longest:,} tokens"
        if not isinstance(traffic := step.action, Traffic):
            continue
        prompt = 0 if traffic.prompt else traffic.prompt_tokens.max
        if context and prompt + traffic.output_tokens.max > context:
            found["context"] = f"takes {context:,} tokens, fewer than the step {name} sends"
        if vocabulary and traffic.token_ids.max >= vocabulary:
            found["vocabulary"] = f"has {vocabulary} token ids, and the step {name} sends higher ones"
        if traffic.images and not towers(config):
            found["images"] = f"takes no images, which the step {name} sends"
    return found


def own_draft(scenario: Scenario) -> dict[str, Any] | None:
    """The speculation, if its draft lies in the model's own checkpoint. Its other keys change no tensor."""
    speculation = as_mapping(scenario.flags.get("speculative-config"))
    if speculation.get("model") or not re.search("mtp|dspark", str(speculation.get("method"))):
        return None
    return {key: value for key, value in speculation.items() if key in ("method", "num_speculative_tokens")}


def derivation_options(scenario: Scenario) -> list[str]:
    """For `python -m vrepro_backends.miniature.derive`."""
    options = ["--speculation", json.dumps(draft)] if (draft := own_draft(scenario)) else []
    return [*options, "--sizes"] if scenario.aiter and scenario.describe else options


def generator_options(scenario: Scenario) -> list[str]:
    """For `python -m vrepro_backends.miniature`, given a scenario that was `fitted` to `mini/auto`."""
    miniature, ranks = scenario.miniature, whole_number(scenario.flags.get(TENSOR_PARALLEL)) or 1
    options = ["--seed", str(miniature.seed), "--overrides", json.dumps(miniature.overrides, sort_keys=True)]
    return options + (["--shrink", str(miniature.real_ranks), str(ranks)] if miniature.shrink else [])
