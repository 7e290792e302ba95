"""Keeping a scenario's secrets out of everything that is stored or shown."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from vrepro.redaction import REDACTED, is_secret_name, redact, secrets_in
from vrepro.scenario.schema import Scenario
from vrepro.text import decode_text

PLACEHOLDER = "<secret>"
_NAMES_AND_PATHS = ("name", "tags", "patches", "hf_config")
_SHORTEST = 6  # hunting for a dummy key such as EMPTY would shred the logs
_HOLDS_A_SECRET = re.compile(
    r"(?i)(^|[._-])(auth|creds|netrc|key|pem|secrets|passwords|id_rsa|id_ed25519)(\.\w+)?$"
)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _is_secret_flag(word: Any) -> bool:
    return isinstance(word, str) and bool(re.fullmatch(r"--?[\w-]+", word)) and is_secret_name(word)


def _follows_secret_flag(words: list[Any], at: int) -> bool:
    return at > 0 and _is_secret_flag(words[at - 1]) and not str(words[at]).startswith("--")


def _named_secrets(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _strings(item) if is_secret_name(name) else _named_secrets(item)
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from _strings(item) if _follows_secret_flag(value, at) else _named_secrets(item)
    elif isinstance(value, str) and _is_secret_flag(value.partition("=")[0]):
        yield value.partition("=")[2]


def secret_values(settings: dict[str, Any]) -> list[str]:
    """The values under secret names and after secret flags, at any depth."""
    return [text for text in _named_secrets(settings) if len(text) >= _SHORTEST and text != PLACEHOLDER]


def secrets_of_inputs(files: Iterable[Path]) -> set[str]:
    """Those in scripts and data. In a file that is named as a secret is, every long word may be one."""
    found: set[str] = set()
    for file in files:
        if "\0" in (text := decode_text(file.read_bytes())):
            continue
        found |= secrets_in(text)
        is_named = is_secret_name(file.stem.removeprefix(".")) or _HOLDS_A_SECRET.search(file.name)
        if is_named and file.suffix not in (".py", ".patch", ".jsonl"):
            found |= set(text.split() if len(text.split()) == 1 and "{" not in text else ())
            found |= set(re.findall(r"""(?<![^\s"'=:,])(?=[^\s"',]*\d)[^\s"',=:]{8,}=*""", text))
    return {value for value in found if len(value) >= _SHORTEST and value not in (PLACEHOLDER, REDACTED)}


def masked_input(data: bytes, known: Iterable[str]) -> bytes:
    """Only the `known` values go, so that the rest of a script runs as it did."""
    for value in sorted(known, key=len, reverse=True):
        for encoding in ("utf-8", "utf-16-le"):  # PowerShell writes the second.
            data = data.replace(value.encode(encoding, "replace"), REDACTED.encode(encoding))
    return data


def masked(value: Any, name: str = "") -> Any:
    if is_secret_name(name) and any(_strings(value)):
        return PLACEHOLDER
    if isinstance(value, dict):
        return {key: masked(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [
            PLACEHOLDER if _follows_secret_flag(value, at) else masked(one) for at, one in enumerate(value)
        ]
    return redact(value) if isinstance(value, str) else value


def _differences(whole: Any, safe: Any, place: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    if isinstance(safe, dict | list):
        for key in safe if isinstance(safe, dict) else range(len(safe)):
            yield from _differences(whole[key], safe[key], [*place, key])
    elif whole != safe:
        yield place, whole


def masked_document(document: dict[str, Any]) -> dict[str, Any]:
    safe = {key: value if key in _NAMES_AND_PATHS else masked(value) for key, value in document.items()}
    known = secret_values(document)
    safe |= {"about": redact(safe["about"], known)} if "about" in safe else {}
    return safe | ({"links": [redact(link, known) for link in safe["links"]]} if "links" in safe else {})


def split_secrets(scenario: Scenario) -> tuple[Scenario, str]:
    """The scenario fit to be stored or shown, and what `join_secrets` needs to make it whole again."""
    document = scenario.to_document()
    safe = masked_document(document)
    return Scenario.model_validate(safe), json.dumps(list(_differences(document, safe, [])))


def join_secrets(scenario: Scenario, secrets: str) -> Scenario:
    """A placeholder that is still there came from a stored scenario; the node's own value then stands."""
    document = scenario.to_document()
    for place, value in json.loads(secrets):
        reduce(getitem, place[:-1], document)[place[-1]] = value
    for key in ("env", "flags"):
        document[key] = {name: value for name, value in document.get(key, {}).items() if value != PLACEHOLDER}
    return Scenario.model_validate(document)
