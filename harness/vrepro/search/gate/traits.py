"""How well a model fits a piece of code, by the words that its config and that code have in common."""

import ast
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from vrepro.search.gate.checkout import Checkout
from vrepro.search.gate.conditions import (
    CONTEXT_PARALLEL,
    EXPERT_PARALLEL,
    RANKS,
    SERVERS,
    SPECULATION,
)
from vrepro.search.gate.knobs import BACKEND, Way
from vrepro.search.gate.setups import COMPILE, DRY, MINI, WITH_IMAGE, Model
from vrepro.search.lines.source import words_in
from vrepro_backends.miniature.config import EXPERT_KEYS, architecture, first_of, has_mtp, quantization_of

# What vLLM's code calls the thing that a config's key or value stands for.
_TRAITS = {
    r"kv_lora_rank": "mla",
    r"index_topk": "sparse indexer dsa",
    r"(routed|num|local)_experts": "moe expert experts router routing topk",
    r"topk_group": "grouped",
    r"shared_expert": "shared",
    r"noaux_tc": "biased correction",
    r"sliding_window|sliding_attention": "sliding swa",
    r"gpt_oss": "sinks swiglu",
    r"linear_attention|linear_num": "gdn mamba recurrent",
    r"linear_attn_config": "kda",
    r"hc_mult": "mhc",
    r"vision_config": "vit vision",
    r"weight_block_size": "block blockscale",
}
_SCHEMES = {"fp8", "mxfp4", "mxfp8", "quark", "awq", "gptq", "modelopt", "compressed", "int8", "int4"}
_OF_A_MODEL = re.compile(r"vllm/(?:model_executor/)?models/(\w+)")
_UNNAMED = -0.03  # Of two models that fit, the plainer one is quicker.
OWN_CODE = 12.0
"""The score of a model for the code of its own architecture."""


def _set_in(config: object) -> Iterator[str]:
    """The keys that have a value, and the values that are short texts."""
    for key, value in config.items() if isinstance(config, dict) else ():
        if value and key not in ("ignore", "exclude", "modules_to_not_convert", "auto_map"):
            yield key
            yield from (
                one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str)
            )
            yield from _set_in(value)


def traits_of(model: Model) -> set[str]:
    text = " ".join(set(_set_in(model.config)))
    traits = {
        word for pattern, words in _TRAITS.items() if re.search(pattern, text) for word in words.split()
    }
    scheme = str(quantization_of(model.config)).replace("'fp4'", "mxfp4")
    traits |= _SCHEMES & words_in(f"{scheme} {model.name}")
    return traits | ({"tensor", "token", "channel"} if "fp8" in traits and "block" not in traits else set())


def fitted(way: Way, model: Model, profile: str) -> Way | None:
    """Without the settings that mean nothing to this model. None if it cannot take the way at all."""
    has_mla, is_sparse = (bool(first_of(model.config, key)) for key in ("kv_lora_rank", "index_topk"))
    words = words_in(way.get(BACKEND, ""))
    if words and ("mla" in way[BACKEND].lower(), "sparse" in words) != (has_mla, is_sparse):
        return None
    lacks = {
        EXPERT_PARALLEL: not first_of(model.config, *EXPERT_KEYS),
        CONTEXT_PARALLEL: not has_mla,
        SERVERS: profile in (DRY, COMPILE),  # A dry server has no connector.
        WITH_IMAGE: not model.takes_images or profile == MINI,
    }
    lacks |= {key: not is_sparse for key in way if ".indexer_" in key}
    lacks |= {key: not has_mla for key in way if ".mla_" in key}
    if any(lacks.get(key) for key in way):
        return None
    way = {key: value for key, value in way.items() if key != RANKS or profile == MINI}
    if SPECULATION in way:
        method = "mtp" if has_mtp(model.config) else "ngram"
        way[SPECULATION] = f"{{method: {method}, num_speculative_tokens: 2}}"
    return way


class Traits:
    def __init__(self, checkout: Checkout, models: Mapping[str, Model]) -> None:
        self._checkout, self._models = checkout, models
        self.refresh()

    def refresh(self) -> None:
        """After a config was fetched."""
        self._traits = {key: traits_of(model) for key, model in self._models.items()}
        known = [self._traits[key] for key, model in self._models.items() if model.config]
        counts = Counter(word for traits in known for word in traits)
        self._weights = {word: 1 + math.log(len(known) / count) / 2 for word, count in counts.items()}

    @cached_property
    def _modules(self) -> dict[str, str]:
        """The last name of each architecture's module, from the checkout's registry."""
        found: dict[str, str] = {}
        for node in ast.walk(self._checkout.source("vllm/model_executor/models/registry.py").tree):
            for pair in zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ():
                match pair:
                    case ast.Constant(str(name)), ast.Tuple([ast.Constant(str(module)), _]):
                        found.setdefault(name, module.removeprefix("vllm.models.").partition(".")[0])
        return found

    def module_in(self, file: str) -> str | None:
        """Set if the file is the code of one architecture."""
        found = _OF_A_MODEL.match(file)
        return found[1] if found and found[1] in self._modules.values() else None

    def runs_module(self, model: Model, module: str) -> bool:
        """Without its config, its name must tell."""
        if model.config:
            return self._modules.get(architecture(model.config)) == module
        letters = [re.sub(r"[^a-z\d]", "", text.lower()) for text in (module, model.name)]
        return letters[0] in letters[1]

    def score(self, model: Model, files: Sequence[str], words: Mapping[str, float]) -> float:
        """`files` hold the line, and then its callers. `words` are those of that code, each with a weight."""
        fit = sum(self._weights.get(word, 1) * words.get(word, _UNNAMED) for word in self._traits[model.key])
        if module := self.module_in(files[0]):
            return fit + OWN_CODE * self.runs_module(model, module)
        if module := next(filter(None, map(self.module_in, files)), None):
            return fit + (OWN_CODE / 6 if self.runs_module(model, module) else -OWN_CODE / 3)
        return fit
