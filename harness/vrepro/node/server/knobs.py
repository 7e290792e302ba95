"""Finds the scenario's variables and flags that had no effect, since they would mislead a comparison."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vrepro.scenario import Scenario
from vrepro.syntax.flags import as_mapping, whole_number

_NAME_IN_CONFIG = {"max-model-len": "max_seq_len"}
_NUMBER_OR_SWITCH = re.compile(r"\d+(\.\d+)?|true|false")
# vLLM settles the graph mode only in the worker, after it has printed its configuration.
_LATER_GRAPH_MODE = re.compile(
    r"(?i)(?:setting|overriding) cudagraph_mode(?:=| to )(?:CUDAGraphMode\.)?(\w+)"
)


def unknown_variables(names: list[str], package: Path) -> Iterator[tuple[str, str]]:
    """`VLLM_` variables that the build never names."""
    if not (names := [name for name in names if re.match(r"(?i)vl+m_", name)]) or not package.is_dir():
        return
    known: set[str] = set()
    for file in (*package.glob("envs.py"), *package.rglob("*.py")):
        known.update(re.findall(r"\bVLLM_[A-Z0-9_]+", file.read_text(encoding="utf-8", errors="replace")))
        if known.issuperset(names):
            return
    for name in (name for name in names if name not in known):
        nearest = "".join(
            f"; did you mean {near}?" for near in difflib.get_close_matches(name.upper(), known, 1, 0.8)
        )
        yield f"env.{name}", f"this build does not know the variable{nearest}"


def replaced_variables(scenario: Scenario, env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for name, value in scenario.env.items():
        if (
            name not in ("PYTHONPATH", "VLLM_PLUGINS")
            and env.get(name) != value
            and "<" not in env.get(name, "")
        ):
            yield f"env.{name}", f"vrepro set it to '{env.get(name, '')}' for this hardware"


def settings_in(said: str) -> dict[str, str]:
    """From the lines in which vLLM prints its configuration, and changes it."""
    pairs = re.findall(r"[ ({]'?(\w+)(?:=|': )'?(?:<\w+\.|torch\.)?([\w.+-]+)", said)
    settings = dict(reversed(pairs))  # the outermost of a name comes first
    later = _LATER_GRAPH_MODE.findall(said)
    return settings | ({"cudagraph_mode": later[-1]} if later else {})


def overridden_flags(flags: dict[str, Any], in_effect: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Only numbers, switches and the graph mode: other values have several spellings."""
    asked = {
        name: (_NAME_IN_CONFIG.get(name, name.replace("-", "_")), value) for name, value in flags.items()
    }
    if "cudagraph_mode" in (compilation := as_mapping(flags.get("compilation-config"))):
        asked["compilation-config.cudagraph_mode"] = ("cudagraph_mode", compilation["cudagraph_mode"])
    for name, (key, value) in asked.items():
        wanted, actual = str(whole_number(value) or value).lower(), in_effect.get(key, "").lower()
        if key == "cudagraph_mode":
            differs = bool(actual) and not wanted.isdecimal() and wanted != actual
        else:
            are_plain = all(map(_NUMBER_OR_SWITCH.fullmatch, (wanted, actual)))
            differs = are_plain and _as_number(wanted) != _as_number(actual)
        if differs:
            yield f"flags.{name}", f"vLLM overrode it with {in_effect[key]}"


def _as_number(text: str) -> float:
    return float({"true": "1", "false": "0"}.get(text, text))
