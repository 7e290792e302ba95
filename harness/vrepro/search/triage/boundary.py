"""Where a failure ends, in a row of releases that leads away from one that has it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vrepro.search.bisect.chooser import BisectVerdict

_MOST_SKIPS = 3


@dataclass(frozen=True)
class Boundary:
    last_bad: str | None
    """None if only the start is known to fail."""
    first_good: str | None
    unknown: Sequence[str]
    """The releases between the two, or beyond the last bad one."""


def find_boundary(
    row: Sequence[str], verdict: Callable[[str], BisectVerdict], known_good: str | None = None
) -> Boundary:
    """Strides grow, since a bug is most often fixed in the next release, and came with the last."""
    bad, good = -1, row.index(known_good) if known_good else len(row)
    stride = 1
    skipped: set[int] = set()
    while left := [at for at in range(bad + 1, good) if at not in skipped]:
        if sum(bad < at < good for at in skipped) >= _MOST_SKIPS:
            break
        at = left[min(stride - 1, len(left) // 2)]
        match verdict(row[at]):
            case BisectVerdict.BAD:
                bad, stride = at, stride * 2
            case BisectVerdict.GOOD:
                good = at
            case _:
                skipped.add(at)
    return Boundary(
        row[bad] if bad >= 0 else None, row[good] if good < len(row) else None, row[bad + 1 : good]
    )
