"""A `mini` profile for an imported scenario, so that a report can be tried with no GPU."""

from typing import Any

from vrepro.errors import InputError
from vrepro.scenario.files import MINIATURE_PREFIX, miniature_names
from vrepro.syntax.flags import whole_number
from vrepro.text import suggestion

_ABOUT_THE_REAL_MODEL = (
    "quantization",
    "load-format",
    "tokenizer",
    "revision",
    "hf-overrides",
    "speculative-config",
)
_LARGEST = {"max-model-len": 32768, "max-num-seqs": 16}


def with_mini_profile(scenario: dict[str, Any], name: str) -> dict[str, Any]:
    if (model := MINIATURE_PREFIX + name.removeprefix(MINIATURE_PREFIX)) not in miniature_names():
        raise InputError(f"--mini: there is no miniature '{model}'; {suggestion(model, miniature_names())}")
    flags: dict[str, Any] = {}
    for flag, value in scenario.get("flags", {}).items():
        if flag.endswith("-parallel-size") or flag in (
            "distributed-executor-backend",
            *_ABOUT_THE_REAL_MODEL,
        ):
            flags[flag] = None
        elif flag in _LARGEST and not 0 < (whole_number(value) or 0) <= _LARGEST[flag]:
            flags[flag] = _LARGEST[flag]
    mini = {"model": model, "needs": {"gpus": 0}, "describe": "MI355X"} | ({"flags": flags} if flags else {})
    is_image = str(scenario.get("build")).startswith("image:")  # a ROCm image is no use without the GPU
    return scenario | {"profiles": {"mini": mini | ({"build": None} if is_image else {})}}
