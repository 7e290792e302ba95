"""Keeping a scenario's secrets out of everything that is stored or shown."""

import json
from collections.abc import Iterator
from typing import Any

from vrepro.redaction import is_secret_name, redact
from vrepro.scenario.schema import Scenario

PLACEHOLDER = "<secret>"
_SHORTEST = 6  # hunting for a dummy key such as EMPTY would shred the logs


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def secret_values(settings: dict[str, Any]) -> list[str]:
    """The values under secret names, at any depth."""
    found: list[str] = []
    for name, value in settings.items():
        if is_secret_name(name):
            found += _strings(value)
        elif isinstance(value, dict):
            found += secret_values(value)
    return [text for text in found if len(text) >= _SHORTEST and text != PLACEHOLDER]


def masked(value: Any, name: str = "") -> Any:
    if is_secret_name(name) and any(_strings(value)):
        return PLACEHOLDER
    if isinstance(value, dict):
        return {key: masked(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def split_secrets(scenario: Scenario) -> tuple[Scenario, str]:
    """The scenario fit to be stored, and what `join_secrets` needs to make it whole again."""
    document = scenario.to_document()
    may_hold_some = ("env", "flags", "build", "aiter", "tests_from", "by_version", "steps")
    safe = {key: masked(document[key]) for key in may_hold_some if key in document}
    hidden = {key: document[key] for key in safe if safe[key] != document[key]}
    return Scenario.model_validate(document | safe), json.dumps(hidden)


def join_secrets(scenario: Scenario, secrets: str) -> Scenario:
    """A placeholder that is still there came from a stored scenario; the node's own value then stands."""
    document = scenario.to_document() | json.loads(secrets)
    for key in ("env", "flags"):
        document[key] = {name: value for name, value in document.get(key, {}).items() if value != PLACEHOLDER}
    return Scenario.model_validate(document)
