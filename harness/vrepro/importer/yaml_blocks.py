"""Find the YAML on a page, fenced or not."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vrepro.errors import InputError
from vrepro.syntax.yaml_text import as_typed, parse_yaml

_KEY = re.compile(r"( *)(?:- +)?[a-z][\w.-]{0,80}:(?: |$)")
_QUOTATION = re.compile(r"^ *> ?")
_LONGEST_BLOCK = 200_000
_MOST_BLOCKS = 2000


@dataclass
class Block:
    start: int  # the index of its first line
    end: int
    text: str

    @cached_property
    def _parsed(self) -> Any:
        try:
            return parse_yaml("\n" * self.start + self.text[:_LONGEST_BLOCK], "line")
        except InputError as error:
            return error

    @property
    def value(self) -> Any:
        return None if self.problem else self._parsed

    @property
    def problem(self) -> str | None:
        return (
            str(self._parsed).replace("line:", "line ", 1) if isinstance(self._parsed, InputError) else None
        )


def blocks(lines: list[str]) -> Iterator[Block]:
    """Each run of lines that starts with a key and goes on like YAML. A `---` ends one."""
    lines = [as_typed(_QUOTATION.sub("", line)) if line[:1] in " >\xa0" else line for line in lines]
    index = count = 0
    while index < len(lines) and count < _MOST_BLOCKS:
        if not (first := _KEY.match(lines[index])):
            index += 1
            continue
        start, margin = index, first[1]
        index += 1
        while index < len(lines) and _goes_on(lines[index], margin):
            index += 1
        count += 1
        yield Block(
            start,
            index,
            textwrap.dedent("\n".join(_unless_comment(line, margin) for line in lines[start:index])),
        )


def _unless_comment(line: str, margin: str) -> str:
    return line if line.startswith(margin) else ""


def _goes_on(line: str, margin: str) -> bool:
    text = line.strip()
    if text.startswith(("```", "~~~")):
        return False
    if not text or text[0] == "#":
        return True
    rest = line[len(margin) :]
    return line.startswith(margin) and (rest.startswith((" ", "- ")) or bool(_KEY.match(rest)))
