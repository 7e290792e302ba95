"""Markdown in which text from logs and scenarios stays text."""

import re
from collections.abc import Iterable, Sequence

from vrepro.text import printable


def _fence_for(text: str, shortest: int) -> str:
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def plain(text: str) -> str:
    """One line of prose."""
    text = re.sub(r"[\\`*_\[\]|~#!@$]", lambda match: "\\" + match[0], printable(" ".join(text.split())))
    # GitHub finds mentions and references after it has undone the escapes. A zero-width space hides them.
    text = re.sub(r"(?<![A-Za-z0-9]\\)@(?=[A-Za-z0-9])|#(?=\d)", "\\g<0>\u200b", text)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def is_link(text: str) -> bool:
    return bool(re.fullmatch(r"https?://[^\s<>\"'`]+", text)) and text.isprintable()


def link_or_plain(text: str) -> str:
    return f"<{text}>" if is_link(text) else plain(text)


def code_block(text: str, language: str = "") -> str:
    text = "\n".join(map(printable, text.strip("\n").split("\n")))
    fence = _fence_for(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [list(map(plain, heading)), ["---"] * len(heading), *(list(map(plain, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
