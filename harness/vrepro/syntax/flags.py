"""`vllm serve` flags: from what a scenario says to an argument list."""

import json
import math
import re
from typing import Any

from vrepro.errors import InputError
from vrepro.syntax.yaml_text import Mapping, Plain

_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17}|[1-9]\d{0,2}(_\d{3}){1,5})")
_DECIMAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d{1,2})?")
_BOOLEANS = {"true": True, "false": False}
_SWITCH_WORDS = {"yes": True, "on": True, "no": False, "off": False}
# `on` and `no` are ordinary values too, so they are booleans only under a name that reads like a switch.
_SWITCH_NAME = re.compile(r"(no|enable|disable|enforce|trust|skip|use|allow|async|fuse|calculate)[-_]")
_WITHOUT_NEGATION = {"disable-log-stats", "aggregate-engine-logging", "headless"}
ALIASES = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "ep": "enable-expert-parallel",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dpe": "data-parallel-external-lb",
    "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local",
    "dpm": "data-parallel-multi-port-external-lb",
    "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "ac": "attention-config",
    "cc": "compilation-config",
    "dc": "diffusion-config",
    "sc": "speculative-config",
    "asc": "api-server-count",
    "q": "quantization",
    "n": "nnodes",
    "r": "node-rank",
    "O": "optimization-level",
}
# argparse takes any start of a name that only one flag has. A bar marks the shortest such start of each flag
# that vrepro itself reads.
ABBREVIATED = (
    *("tensor-p|arallel-size", "pip|eline-parallel-size", "prefill-con|text-parallel-size"),
    *("decode-c|ontext-parallel-size", "enable-expert-p|arallel", "distributed-e|xecutor-backend"),
    *("gpu-m|emory-utilization", "max-model|-len", "max-num-b|atched-tokens", "max-num-se|qs"),
    *("speculative-c|onfig", "compilation|-config", "load-f|ormat", "hf-o|verrides"),
    *("served-m|odel-name", "download|-dir", "trust-rem|ote-code", "language-m|odel-only"),
)
_LONG_NAMES = ALIASES | {
    start + rest[:length]: start + rest
    for start, _, rest in (flag.partition("|") for flag in ABBREVIATED)
    for length in range(len(rest))
}
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,6})?)([kmgtKMGT])")
# Stored scenarios may hold the other aliases, and must still open.
_REFUSED_ALIASES = ("tp", "pp", "dp", "ep", "cc", "q", "O")
PARALLEL_SIZES = tuple(f"{kind}-parallel-size" for kind in ("tensor", "pipeline", "data", "prefill-context"))


def typed(value: Any, name: str = "", *, in_json: bool = False) -> Any:
    """Give unquoted scalars a type. Outside JSON a decimal stays text, so `1.10` is passed on as written."""
    if isinstance(value, dict):
        return {key: typed(item, key, in_json=True) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item, in_json=in_json) for item in value]
    if not isinstance(value, Plain):
        return value
    word = value.lower()
    if word in _BOOLEANS:
        return _BOOLEANS[word]
    if word in _SWITCH_WORDS and _SWITCH_NAME.match(name):
        return _SWITCH_WORDS[word]
    if _INTEGER.fullmatch(value):
        return int(value)
    if in_json and _DECIMAL.fullmatch(value):
        return float(value)
    return str(value)


def as_text(value: Any) -> Any:
    """An environment value as written, but for the separators of `16_384`."""
    if isinstance(value, Plain) and _INTEGER.fullmatch(value):
        return value.replace("_", "")
    return str(value) if isinstance(value, int | float) else value


def long_name(flag: str) -> str:
    """The name that vLLM's parser takes this spelling for."""
    name = flag.lstrip("-").replace("_", "-")
    return _LONG_NAMES.get(name, name)


def with_canonical_names(flags: Mapping) -> Mapping:
    """One spelling for each flag, so that a profile overrides it however it was typed."""
    canonical, shortened = Mapping(flags.place), set[str]()
    for written, value in flags.items():
        place = flags.places[written]
        spelled, *path = written.lstrip("-").split(".")
        name = long_name(spelled)
        if spelled in _REFUSED_ALIASES:
            raise InputError(f"{place}: flags go by their long names; did you mean '{name}'?")
        if name == "model":
            raise InputError(f"{place}: the model is no flag; did you mean the top-level key 'model'?")
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", name):
            raise InputError(f"{place}: '{written}' is no flag name; write it as 'max-model-len: 4096'")
        # A stored scenario may hold a flag under two names. The last counts, as it did in vLLM.
        is_shortened, parent = name != spelled.replace("_", "-"), canonical
        if not path and (is_shortened or name in shortened):
            canonical.pop(name, None)
        if is_shortened:
            shortened.add(name)
        for key in path:
            if not isinstance(parent.get(name), Mapping):
                parent.add(name, Mapping(place), place)
            parent, name = parent[name], key
        parent.add(name, value, place)
    return canonical


def whole_number(value: Any) -> int | None:
    """As vLLM reads one, from text too: `32k` is 32,000 and `32K` is 32,768."""
    if size := _SIZE.fullmatch(str(value)):
        base = 1000 if size[2].islower() else 1024
        return int(float(size[1]) * base ** ("kmgt".index(size[2].lower()) + 1))
    return int(value) if re.fullmatch(r"[0-9]{1,18}", str(value)) else None


def as_mapping(value: Any) -> dict[str, Any]:
    """A flag's JSON, which a scenario may hold as text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def world_size(flags: dict[str, Any]) -> int:
    """How many ranks the flags ask for."""
    return math.prod(whole_number(flags.get(name)) or 1 for name in PARALLEL_SIZES)


def to_arguments(flags: dict[str, Any]) -> list[str]:
    arguments = []
    for name, value in flags.items():
        if value is True:
            arguments.append(f"--{name}")
        elif value is False:
            if name not in _WITHOUT_NEGATION and not name.startswith("no-"):
                arguments.append(f"--no-{name}")
        elif isinstance(value, list):
            arguments += [f"--{name}", *map(_argument, value)]
        elif (text := _argument(value)).startswith("-"):
            arguments.append(f"--{name}={text}")  # or it would be read as another flag
        else:
            arguments += [f"--{name}", text]
    return arguments


def _argument(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
