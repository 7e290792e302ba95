"""The index: which lines each set-up executed when it last ran. It guides the choice, and proves nothing.

A line is known by a mark of its file, function and text, so that the index holds across nearby commits.
"""

import contextlib
import re
import secrets
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from vrepro.builds.cache import Cache
from vrepro.node.job.executed import Lines
from vrepro.records import Record
from vrepro.search.gate.setups import Setup

_DEFINITION = re.compile(r"(    )?(?:async )?(?:def|class) (\w+)")


@lru_cache(64)
def marks_of(file: str, text: str) -> list[int]:
    """By line number."""
    marks, outer, inner, seen = [0], "", "", Counter[str]()
    for line in text.split("\n"):
        if found := _DEFINITION.match(line):
            outer, inner = (outer, found[2]) if found[1] else (found[2], "")
        seen[name := f"{file} {outer} {inner} {line.strip()}"] += 1
        marks.append(zlib.crc32(name.encode(errors="replace"), seen[name]))
    return marks


class _About(Record):
    setup: Setup
    base: str
    passed: bool
    seconds: float


@dataclass(frozen=True)
class Entry:
    setup: Setup
    base: str
    """The commit that the gate which ran it compared with."""
    passed: bool
    seconds: float
    marks: np.ndarray
    """Sorted."""

    def count(self, marks: Collection[int]) -> int:
        """How many of these lines it executed."""
        wanted = np.fromiter(marks, np.uint32)
        return int((self.marks.searchsorted(wanted, "right") - self.marks.searchsorted(wanted)).sum())


def _read(paths: Iterable[Path]) -> dict[Setup, Entry]:
    entries = {}
    for path in paths:
        # A damaged entry costs one more run.
        with (
            contextlib.suppress(OSError, ValueError, KeyError, EOFError, BadZipFile),
            np.load(path) as stored,
        ):
            about = _About.model_validate_json(str(stored["about"]))
            entries[about.setup] = Entry(**dict(about), marks=stored["marks"])
    return entries


class LineIndex:
    def __init__(self, cache: Cache, version: str, *, fresh: bool = False) -> None:
        """Each minor version has its own. What that lacks is taken from the other that was used last."""
        self._folder = cache.entry("lines", ".".join(version.split(".")[:2]))
        others = (folder for folder in self._folder.parent.glob("[0-9]*") if folder != self._folder)
        folders = [*sorted(others, key=lambda folder: folder.stat().st_mtime)[-1:], self._folder]
        self.entries = {} if fresh else _read(path for one in folders for path in sorted(one.glob("*.npz")))

    def add(
        self, setup: Setup, base: str, passed: bool, seconds: float, lines: Lines, text: Callable[[str], str]
    ) -> None:
        """`text` gives a file as it was in that run."""
        found: list[int] = []
        for file, numbers in lines.items():
            marks = marks_of(file, text(file))
            found += (marks[number] for number in numbers if number < len(marks))
        about = _About(setup=setup, base=base, passed=passed, seconds=seconds)
        entry = self.entries[setup] = Entry(**dict(about), marks=np.unique(np.array(found, np.uint32)))
        unfinished = self._folder / secrets.token_hex(8)
        with contextlib.suppress(OSError), unfinished.open("wb") as output:
            np.savez(output, about=about.model_dump_json(), marks=entry.marks)
            unfinished.rename(self._folder / f"{setup.name}.npz")
