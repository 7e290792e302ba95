"""Turns validation errors into lines of the form `file:line: what is wrong; the fix`."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from vrepro.scenario.schema import FORMAT_VERSION, Scenario
from vrepro.scenario.servers import ServerSpec
from vrepro.syntax.yaml_text import Mapping
from vrepro.text import suggestion

_WANTED = {
    "model_type": "a mapping of keys to values",
    "dict_type": "a mapping of keys to values",
    "list_type": "a list",
    "string_type": "text",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)


def _keys_allowed_at(path: Sequence[int | str], section: type[BaseModel]) -> list[str]:
    for before, key in pairwise([None, *path]):
        is_a_servers_name = before == "servers" and section is ServerSpec
        if isinstance(key, str) and not is_a_servers_name:
            section = next(_sections_in(section.model_fields[key].annotation))
    return [*section.model_fields, *(["profiles", "backends"] if section is Scenario else [])]


def _follow(document: Mapping, path: Sequence[int | str]) -> tuple[str, str]:
    """The place and dotted name of the deepest part of `path` that the user wrote."""
    value: Any = document
    place, written = document.place, []
    for key in path:
        if isinstance(value, Mapping) and isinstance(key, str) and key in value:
            place, value = value.places[key], value[key]
        elif isinstance(value, list) and isinstance(key, int):
            value = value[key]
            place = getattr(value, "place", place)
        else:
            break
        written.append(str(key))
    return place, ".".join(written)


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "nothing" if value is None else repr(str(value)[:60])


def _explain(error: Any, root: type[BaseModel]) -> str:
    kind, path, value = error["type"], error["loc"], error["input"]
    if kind == "extra_forbidden":
        return f"unknown key; {suggestion(path[-1], _keys_allowed_at(path[:-1], root))}"
    if kind == "missing":
        return f"the key '{path[-1]}' is missing; add it"
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        return f"unknown value {_shown(value)}; {suggestion(str(value), choices)}"
    if path == ("version",) and kind == "less_than_equal":
        return f"this vrepro reads version {FORMAT_VERSION}, not {value}; upgrade vrepro"
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind in _WANTED:
        return f"expected {_WANTED[kind]}, found {_shown(value)}"
    return f"{error['msg'].replace('Input should', 'it must')}, found {_shown(value)}"


def describe_problems(
    error: ValidationError, document: Mapping, root: type[BaseModel] = Scenario
) -> list[str]:
    lines = []
    for problem in error.errors()[:20]:
        place, name = _follow(document, problem["loc"])
        lines.append(": ".join(filter(None, [place, name, _explain(problem, root)])))
    return list(dict.fromkeys(lines))
