"""The builds that a bisect chooses among, in a row, with the change that lies between each two."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

Find = Literal["culprit", "fix"]


@dataclass(frozen=True)
class Revision:
    name: str
    """A full hash, or a version."""
    subject: str = ""
    files: tuple[str, ...] = ()
    native: bool = False
    """Builds on its two sides cannot share compiled code."""


@dataclass(frozen=True)
class BuildRange:
    """From the good end to the bad end: change k, counted from 1, lies between builds k - 1 and k."""

    builds: tuple[str, ...]
    """Full hashes, or versions."""
    changes: tuple[Revision, ...]
    find: Find = "culprit"
    repo: str | None = None
    """As it goes into a build spec. None for releases."""
    clone: Path | None = None
    notes: tuple[str, ...] = ()
    whole: "BuildRange | None" = None
    """The range before commits were dropped from it."""

    def towards_fix(self) -> Self:
        """Read from new to old, a fix is where the failure begins."""
        return replace(self, builds=self.builds[::-1], changes=self.changes[::-1], find="fix")

    def keeping(self, runs: Callable[[Revision], bool]) -> Self:
        """Drops the commits that change nothing that runs, since the builds on their two sides are equal."""
        kept = [change for change in self.changes if runs(change)]
        if len(kept) == len(self.changes):
            return self
        inner = kept[:-1] if self.find == "culprit" else kept[1:]
        note = f"{len(self.changes) - len(kept)} of the {len(self.changes)} commits change nothing that runs."
        builds = (self.builds[0], *(change.name for change in inner), self.builds[-1])
        return replace(self, builds=builds, changes=tuple(kept), notes=(*self.notes, note), whole=self)

    def around(self, change: Revision) -> "BuildRange":
        """The builds on the change's two sides, with the commits that were dropped between them."""
        whole, at = self.whole or self, self.changes.index(change)
        first, last = (whole.builds.index(build) for build in self.builds[at : at + 2])
        return replace(whole, builds=whole.builds[first : last + 1], changes=whole.changes[first:last])

    def spec(self, build: str) -> str:
        return f"{self.repo}@{build}" if self.repo else build

    @property
    def unit(self) -> str:
        return "commit" if self.repo else "release"

    @property
    def newest(self) -> str:
        return self.builds[-1 if self.find == "culprit" else 0]


def short(name: str) -> str:
    return name[:9] if len(name) >= 40 else name
