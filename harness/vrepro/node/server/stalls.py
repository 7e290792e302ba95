"""Tells a server that is stuck from one that is slow.

`/health` answers while a server hangs, and a waiting rank spins on its CPU, so neither is taken as progress.
"""

import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil

from vrepro.diagnose import Cause, make_cause
from vrepro.diagnose.model import Tier
from vrepro.node.server.members import Member
from vrepro.node.server.stacks import Stack, StackFrame, take_stack

_COMPILERS = re.compile(r"cc1|cc1plus|clang.*|hipcc|lld|ld(\..*)?|ptxas|cicc|nvcc|llc|opt|as|lto1")
_COMPILING = re.compile(
    r"/triton/(compiler|backends)/|/torch/_(inductor/(?!output_code|utils)|dynamo/(symbolic|convert))"
    r"|/flydsl/(compiler|_mlir)/|/tilelang/(engine|contrib)/"
)
_WAITING = re.compile(
    r"/(threading|selectors|queue|socket|asyncio/.*|multiprocessing/.*|concurrent/.*|zmq/.*|uvloop/.*"
    r"|torch/distributed/.*|shm_broadcast|vllm/distributed/utils|contextlib|filelock/.*|file_baton)\.py$"
)
_ENGINE_LOOP = re.compile(r"(run|worker)_busy_loop")
_MODEL_WORK = re.compile(r"_?(forward|sample|propose)")
_BUSY_SHARE = 0.05
_MOVING_BYTES_A_SECOND = 200_000
_STOPPED_SECONDS = 15


def _is_waiting(stack: Stack) -> bool:
    return bool(stack.frames and _WAITING.search(stack.frames[0].file))


def waiting_place(frames: tuple[StackFrame, ...]) -> str:
    """The innermost function that says what is waited for, rather than how."""
    telling = [frame for frame in frames if not _WAITING.search(frame.file)] or frames
    return f"{telling[0].function} ({Path(telling[0].file).name})" if telling else "an unknown place"


class StallDetector:
    def __init__(self, limit: float) -> None:
        self.stacks: list[Stack] = []
        self.engines_poll = False
        """An engine that waits for a KV transfer takes empty steps, which are no progress."""
        self._limit = limit
        self.last_progress = self._last_look = time.monotonic()
        self._usage: dict[int, tuple[float, int]] = {}
        self._seen: set[tuple[int, tuple[StackFrame, ...]]] = set()

    def note_progress(self, at: float | None = None) -> None:
        self.last_progress = max(self.last_progress, at or time.monotonic())

    @property
    def is_due(self) -> bool:
        """Whether it has been quiet for long enough that `look` is worth its cost."""
        return time.monotonic() - max(self.last_progress, self._last_look) >= min(self._limit / 4, 16)

    def look(self, processes: list[psutil.Process], members: list[Member]) -> Cause | None:
        quiet = time.monotonic() - self.last_progress
        busy, works_outside_python = self._measure(processes)
        stopped = [member for member in members if member.state == psutil.STATUS_STOPPED]
        self.take_stacks(members)
        if stopped and quiet >= min(self._limit, _STOPPED_SECONDS):
            return self.where_it_waits(members)
        if works_outside_python or [
            stack for stack in self.stacks if stack.pid in busy and self._moves(stack)
        ]:
            self.note_progress()
        return None if time.monotonic() - self.last_progress < self._limit else self.where_it_waits(members)

    def take_stacks(self, members: list[Member]) -> None:
        with ThreadPoolExecutor(8) as pool:
            self.stacks = list(pool.map(lambda member: take_stack(member.process, member.title), members))

    def where_it_waits(self, members: list[Member]) -> Cause:
        """By the last stacks, which must be those of `members`."""
        if stopped := [member for member in members if member.state == psutil.STATUS_STOPPED]:
            return self._cause(
                f"{stopped[0].role} is stopped by a signal, and the server waits for it", stopped
            )
        # Others wait for the one that is stuck; if all wait, the ranks say more than the front end.
        pairs = sorted(
            zip(members, self.stacks, strict=True),
            key=lambda pair: (_is_waiting(pair[1]), pair[0].role != "Worker", pair[0].role != "EngineCore"),
        )
        if not pairs:
            return replace(self._cause("no progress", []), tier=Tier.ECHO)
        role, place = pairs[0][0].role, waiting_place(pairs[0][1].frames)
        stuck = [
            member for member, stack in pairs if member.role == role and waiting_place(stack.frames) == place
        ]
        tier = Tier.VICTIM if _is_waiting(pairs[0][1]) else Tier.SILENCE
        return replace(self._cause(f"no progress: {role} waits in {place}", stuck), tier=tier)

    def _moves(self, stack: Stack) -> bool:
        if not stack.frames or any(_COMPILING.search(frame.file) for frame in stack.frames):
            return True  # A busy process whose stack cannot be read counts as working.
        functions = [frame.function for frame in stack.frames]
        if (
            self.engines_poll
            and any(map(_ENGINE_LOOP.match, functions))
            and not any(map(_MODEL_WORK.match, functions))
        ):
            return False
        is_new = (stack.pid, stack.frames) not in self._seen
        self._seen.add((stack.pid, stack.frames))
        return is_new and not _is_waiting(stack)

    def _measure(self, processes: list[psutil.Process]) -> tuple[set[int], bool]:
        """The pids that were busy since the last look, and whether any compiled or moved files."""
        now = time.monotonic()
        elapsed, self._last_look = now - self._last_look, now
        busy, working = set(), False
        for process in processes:
            with contextlib.suppress(psutil.Error):
                counters = process.io_counters()
                moved = max(counters.read_chars, counters.read_bytes) + counters.write_chars
                usage = (sum(process.cpu_times()[:2]), moved)
                before = self._usage.get(process.pid, (0.0, 0))
                self._usage[process.pid] = usage
                if usage[0] - before[0] > _BUSY_SHARE * elapsed:
                    busy.add(process.pid)
                working |= usage[0] > before[0] and bool(_COMPILERS.fullmatch(process.name()))
                working |= usage[1] - before[1] > _MOVING_BYTES_A_SECOND * elapsed
        return busy, working

    def _cause(self, title: str, members: list[Member]) -> Cause:
        pids = {member.process.pid for member in members}
        text = next((stack.text for stack in self.stacks if stack.pid in pids), "")
        ranks = sorted(member.rank for member in members if member.rank is not None)
        return make_cause("stall", title, excerpt="\n".join(text.splitlines()[:30]), ranks=ranks)
