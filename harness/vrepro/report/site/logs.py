"""The part of a log that a run's page shows."""

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

from vrepro.records import Failure
from vrepro.text import printable

_BYTES_BEFORE, _BYTES_AFTER = 32_000, 24_000
_LINES_ABOVE, _LAST_LINES = 10, 25
_SHORTEST_CLUE = 12


@dataclass(frozen=True)
class LogView:
    earlier: str
    """Folded away, so that the rest is what opens."""
    above: str
    marked: str
    below: str
    is_cut: bool


def _clues(failure: Failure) -> Iterator[str]:
    """The excerpt's lines, those most like the title first. Neither holds the log's prefixes."""
    lines = [line.strip()[:300] for line in failure.excerpt.splitlines()[::-1][:40]]
    yield failure.title
    yield from sorted(lines, key=lambda line: -SequenceMatcher(None, failure.title[:300], line).ratio())


def _text(data: bytes) -> str:
    return printable(data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n"))


def view_of(path: Path, failure: Failure | None) -> LogView | None:
    """At the failure's line if the log holds it, and otherwise at the end."""
    with path.open("rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return None
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
            clues = (clue.encode(errors="replace") for clue in (_clues(failure) if failure else ()))
            places = (log.find(clue) for clue in clues if len(clue) >= _SHORTEST_CLUE)
            at = next((place for place in places if place >= 0), size)
            start, end = max(0, at - _BYTES_BEFORE), min(size, at + _BYTES_AFTER)
            before, after = _text(log[start:at]), _text(log[at:end])
    if at == size:
        lines = before.split("\n")
        return LogView("\n".join(lines[:-_LAST_LINES]), "\n".join(lines[-_LAST_LINES:]), "", "", start > 0)
    *above, lead = before.split("\n")
    rest, _, below = after.partition("\n")
    earlier_lines, shown_lines = above[:-_LINES_ABOVE], above[-_LINES_ABOVE:]
    shown = "".join(f"{line}\n" for line in shown_lines)
    return LogView("\n".join(earlier_lines), shown, lead + rest, f"\n{below}", start > 0 or end < size)
