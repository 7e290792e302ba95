"""A server's flags and variables as one mapping, keyed by `--flag` and `VARIABLE`, and their sources."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from vrepro.importer.layout import sized
from vrepro.importer.options import merged
from vrepro.importer.vocabulary import opposites

Settings = dict[str, Any]


class Evidence(Enum):
    """How sure a setting is, the surest first."""

    GIVEN = "--set"
    COMMAND = "the command"
    SENTENCE = "the text"
    RECIPE = "vLLM's recipe"
    GUESS = "a guess"


@dataclass(frozen=True)
class Source:
    evidence: Evidence
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.evidence.value}, line {self.line}" if self.line else self.evidence.value


@dataclass(frozen=True)
class Mention:
    name: str
    value: Any
    is_absent: bool = False
    """The set-up is without it."""
    is_passing: bool = False
    """It is only named, with no word that says that it was set."""

    def __str__(self) -> str:
        return f"without {self.name}" if self.is_absent else spelled(self.name, self.value)


def spelled(name: str, value: Any) -> str:
    if value is True:
        return name
    text = value if isinstance(value, str) else json.dumps(value)
    return f"{name} {text}" if name.startswith("--") else f"{name}={text}"


def rivals(name: str) -> list[str]:
    """The names under which one setting may stand."""
    return [name, *(f"--{flag}" for flag in opposites(name[2:]))] if name.startswith("--") else [name]


def changed(settings: Settings, changes: Iterable[Mention]) -> Settings:
    settings = dict(settings)
    for change in changes:
        before = settings.get(change.name)
        for name in [change.name] if change.is_absent else rivals(change.name):
            settings.pop(name, None)
        if isinstance(before, dict) and isinstance(change.value, dict) and not change.is_absent:
            settings[change.name] = merged(before, change.value)
        elif not change.is_absent:
            settings[change.name] = change.value
    return settings


def difference(before: Settings, after: Settings) -> list[Mention]:
    kept = {rival for name in after for rival in rivals(name)}
    gone = [Mention(name, value, is_absent=True) for name, value in before.items() if name not in kept]
    return [Mention(name, value) for name, value in after.items() if before.get(name) != value] + gone


def settings_of(scenario: dict[str, Any]) -> Settings:
    return scenario.get("env", {}) | {f"--{name}": value for name, value in scenario.get("flags", {}).items()}


def flags_of(settings: Settings) -> dict[str, Any]:
    return {name[2:]: value for name, value in settings.items() if name.startswith("--")}


def variables_of(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if not name.startswith("--")}


def with_settings(scenario: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """In place of the scenario's own, and with the number of GPUs that they ask for."""
    flags, env = flags_of(settings), variables_of(settings)
    last = {key: scenario[key] for key in ("servers", "transfer", "steps") if key in scenario}
    head = {key: value for key, value in scenario.items() if key not in ("env", "flags", *last)}
    whole = head | {"needs": scenario.get("needs", {}), "env": env, "flags": flags} | last
    whole = sized(whole) if scenario.get("model") else whole
    return {key: value for key, value in whole.items() if value}
