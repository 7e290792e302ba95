"""Which rank a line's writer is."""

import re

MOST_WRITERS = 4096

_PID = re.compile(rb"pid=(\d+)")
_STATED = re.compile(rb"rank=?(\d{1,5})")
_AXES = [re.compile(rb"[_ ]%b(\d{1,5})" % axis) for axis in (b"DP", b"PP", b"PCP", b"TP")]  # slowest first


class Ranks:
    def __init__(self) -> None:
        self.writers: dict[bytes, int | None] = {}  # each with the rank that it stated, if any

    def meet(self, writer: bytes, rank: int | None = None) -> None:
        if len(self.writers) < MOST_WRITERS and self.writers.get(writer) is None:
            self.writers[writer] = rank

    def by_pid(self) -> dict[int, int]:
        sizes = self._sizes()
        ranks = {}
        # A name such as Worker_TP3 comes last, and so wins over a rank stated within a smaller group.
        for writer in sorted(self.writers, key=lambda writer: self.writers[writer] is None):
            rank = _named_rank(writer, sizes)
            rank = self.writers[writer] if rank is None else rank
            if rank is not None and (pid := _PID.search(writer)):
                ranks[int(pid[1])] = rank
        return ranks

    def of(self, writers: list[bytes]) -> list[int | None]:
        by_pid, sizes = self.by_pid(), self._sizes()
        pids = [_PID.search(writer) for writer in writers]
        return [
            by_pid.get(int(pid[1]) if pid else -1, _named_rank(writer, sizes))
            for writer, pid in zip(writers, pids, strict=True)
        ]

    def _sizes(self) -> list[int]:
        everyone = b"".join(self.writers)
        return [1 + max(map(int, axis.findall(everyone)), default=0) for axis in _AXES]


def _named_rank(writer: bytes, sizes: list[int]) -> int | None:
    if stated := _STATED.search(writer):
        return int(stated[1])
    places = [axis.search(writer) for axis in _AXES]
    if b"Worker" not in writer or not any(places):
        return None
    rank = 0
    for place, size in zip(places, sizes, strict=True):
        rank = rank * size + (int(place[1]) if place else 0)
    return rank
