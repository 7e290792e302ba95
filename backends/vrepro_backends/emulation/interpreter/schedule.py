"""Runs a grid: in groups of programs that agree, and in turns once programs wait for each other.

A program that waits keeps its place in the kernel on a thread of its own. Only one thread runs at a time,
and they take turns in a fixed order, so a launch is repeatable.
"""

import collections
import contextvars
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from .builder import LockstepBuilder, Split, agreed

# As on a GPU, further programs start only when some of these have ended.
MAX_RESIDENT = 4096
# A loop that polls with plain loads looks like any other, until it has turned this often.
_LONG_LOOP = 2000


class SpinError(Exception):
    """A `while` loop did not end in time."""


class _Abandoned(BaseException):
    """Unwinds a waiting program, because another one has failed."""


class Schedule:
    def __init__(
        self, builder: LockstepBuilder, kernel: Callable[[], object], grid: tuple[int, ...], patience: float
    ) -> None:
        """A `while` loop is given up once no program has ended for `patience` seconds."""
        self._builder, self._kernel, self._patience = builder, kernel, patience
        builder.set_grid_dim(*grid, *[1] * (3 - len(grid)))
        self._unstarted = [np.arange(math.prod(grid))] if math.prod(grid) else []
        self._waiting: collections.deque[threading.Event] = collections.deque()
        self._threads: list[threading.Thread] = []
        self._error: BaseException | None = None
        self._last_end = time.monotonic()

    def run(self) -> None:
        self._work()
        for thread in self._threads:  # the list grows meanwhile
            thread.join()
        self._builder.begin(np.arange(0))
        if self._error:
            raise self._error

    def _work(self) -> None:
        try:
            while self._unstarted and not self._error:
                self.run_group(self._unstarted.pop())
        except _Abandoned:
            pass
        except BaseException as error:
            self._error = error
            for turn in self._waiting:
                turn.set()
        else:
            if self._waiting:
                self._waiting.popleft().set()

    def run_group(self, programs: np.ndarray) -> None:
        self._builder.begin(programs)
        try:
            self._kernel()
        except Split as split:
            self._builder.undo_stores()
            order = np.argsort(split.labels, kind="stable")
            _, starts = np.unique(split.labels[order], return_index=True)
            self._unstarted += reversed(np.split(programs[order], starts[1:]))
        else:
            self._last_end = time.monotonic()

    def turns(self) -> Iterator[None]:
        """The turns of a `while` loop. A program waits if it polls an address twice and gets one answer."""
        for turn in itertools.count():
            repeated_polls = self._builder.repeated_polls
            yield
            if self._builder.repeated_polls > repeated_polls or turn >= _LONG_LOOP:
                self._let_others_run()
            if self._error:
                raise _Abandoned
            if time.monotonic() - self._last_end > self._patience:
                raise SpinError

    def _let_others_run(self) -> None:
        may_start = self._unstarted and len(self._waiting) + 1 < MAX_RESIDENT
        if not (may_start or self._waiting):
            return
        # Others will see this program's stores, so they can never be undone: it must go on alone.
        programs = self._builder.programs
        agreed(programs)
        own_turn = threading.Event()
        self._waiting.append(own_turn)
        if may_start:
            # The context holds NumPy's error settings.
            thread = threading.Thread(target=contextvars.copy_context().run, args=[self._work], daemon=True)
            self._threads.append(thread)
            thread.start()
        else:
            self._waiting.popleft().set()
        own_turn.wait()
        self._builder.begin(programs)
