"""Flags and variables that only some builds get, as when a flag was renamed along a range."""

import re
from typing import Annotated, Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import AfterValidator

from vrepro.syntax.flags import long_name
from vrepro.syntax.values import OneOrMore, Options, Section, Text, VariableName, Word

COMMIT_CONDITION = re.compile(r"(before|since) ([0-9a-f]{7,40})")


def _condition(text: str) -> str:
    try:
        if COMMIT_CONDITION.fullmatch(text) or SpecifierSet(text):
            return text
    except InvalidSpecifier:
        pass
    raise ValueError("write 'when' as \"<0.20\", \">=0.18,<0.20\", 'before COMMIT' or 'since COMMIT'")


def _long_names(flags: dict[str, Any]) -> dict[str, Any]:
    if wrong := [name for name in flags if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", long_name(name))]:
        raise ValueError(f"'{wrong[0]}' is no flag name; write it as 'max-model-len: 4096'")
    return {long_name(name): value for name, value in flags.items()}


class VersionRule(Section):
    when: Annotated[Word, AfterValidator(_condition)]
    """Versions, such as "<0.20"; or `before COMMIT` or `since COMMIT`, for builds from a repository."""
    flags: Annotated[Options, AfterValidator(_long_names)] = {}
    env: dict[VariableName, Text] = {}
    without: Annotated[list[Word], OneOrMore] = []
    """Flags and variables to leave out."""
