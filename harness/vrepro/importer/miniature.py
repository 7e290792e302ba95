"""A `mini` profile for an imported scenario, so that a report can be tried with no GPU."""

from typing import Any

from vrepro.errors import InputError
from vrepro.importer.layout import on_a_cpu
from vrepro.scenario.deviations import config_at, shipped_miniature_lacks
from vrepro.scenario.files import MINIATURE_PREFIX, miniature_names
from vrepro.scenario.miniature import LEFT_OUT, fitted
from vrepro.scenario.parts import LOCAL_SIZE
from vrepro.scenario.schema import AUTO, Scenario
from vrepro.syntax.flags import whole_number
from vrepro.text import suggestion
from vrepro_backends.miniature.config import EXPERT_KEYS, first_of

_ABOUT_THE_REAL_MODEL = ("quantization", "hf-overrides", "speculative-config")
_ABOUT_EXPERTS = ("enable-expert-parallel", "enable-eplb", "eplb-config", "all2all-backend")
_LONGEST_CONTEXT, _MOST_REQUESTS = 32768, 16


def _changed_flags(flags: dict[str, Any], model: str) -> dict[str, Any]:
    """For a shipped miniature. `mini/auto` fits the flags when it runs."""
    config = config_at(model) or {}
    unfit = [*LEFT_OUT, *_ABOUT_THE_REAL_MODEL, *(() if first_of(config, *EXPERT_KEYS) else _ABOUT_EXPERTS)]
    changed: dict[str, Any] = {
        flag: None for flag in flags if flag in unfit or flag.endswith("-parallel-size")
    }
    limits = {
        "max-model-len": (
            whole_number(flags.get("max-model-len")),
            min(_LONGEST_CONTEXT, first_of(config, "max_position_embeddings")),
        ),
        "max-num-seqs": (whole_number(flags.get("max-num-seqs")), _MOST_REQUESTS),
    }
    return changed | {
        flag: limit
        for flag, (asked, limit) in limits.items()
        if flag in flags and not 0 < (asked or 0) <= limit
    }


def with_mini_profile(scenario: dict[str, Any], name: str) -> dict[str, Any]:
    known = [AUTO, *miniature_names()]
    if (model := MINIATURE_PREFIX + name.removeprefix(MINIATURE_PREFIX)) not in known:
        raise InputError(f"--mini: there is no miniature '{model}'; {suggestion(model, known)}")
    if model == AUTO and not (scenario.get("model") or scenario.get("hf_config")):
        raise InputError("--mini auto: the paste names no model to shrink; add its `vllm serve` line")
    mini = {"model": model, **on_a_cpu(scenario), "describe": "MI355X"}
    holders = [(mini["servers"][key], server) for key, server in scenario.get("servers", {}).items()]
    for holder, written in [(mini, scenario), *holders]:
        own = written.get("flags", {})
        # On one machine, all ranks of data parallelism are local.
        flags = dict.fromkeys(own.keys() & {LOCAL_SIZE}) if model == AUTO else _changed_flags(own, model)
        holder |= {"flags": flags} if flags else {}
    is_image = str(scenario.get("build")).startswith("image:")  # a ROCm image is no use without the GPU
    return scenario | {"profiles": {"mini": mini | ({"build": None} if is_image else {})}}


def mini_profile_notes(scenario: dict[str, Any]) -> list[str]:
    """All that the profile from `with_mini_profile` leaves out."""
    mini, flags, model = scenario["profiles"]["mini"], scenario.get("flags", {}), scenario.get("model")
    if mini["model"] == AUTO:
        shrunk = Scenario.model_construct(model=AUTO, hf_config=model, flags=flags)
        first = (
            f"mini/auto shrinks {model} to one layer of each kind, with few experts, random weights and no "
            "vision tower; a run's deviations give the sizes."
        )
        return [first, *(f"under the profile mini: {note}" for note in fitted(shrunk)[1])]
    notes = list(shipped_miniature_lacks(mini["model"], model, scenario.get("hf_config")))
    for flag, value in mini.get("flags", {}).items():
        change = "leaves out" if value is None else f"has {value} for"
        notes.append(
            f"the profile mini {change} --{flag}" + ("" if flags[flag] is True else f" {flags[flag]}")
        )
    return notes
