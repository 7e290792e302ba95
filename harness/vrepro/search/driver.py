"""Carries out a search: keeps the nodes busy with the runs that a strategy asks for, and journals them."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from vrepro.errors import InputError, UntestableError
from vrepro.records import Record, Result
from vrepro.runs import Plan, Progress
from vrepro.runs.identity import is_resolved, run_identity
from vrepro.search.earlier import Earlier
from vrepro.search.journal import End, Journal, Ran
from vrepro.store.folders import read_result, write_whole

_MOST_INFRA_FAILURES = 3

How = Literal["ran", "reused", "replayed"]
Run = Callable[[Plan, Progress, threading.Event], Result]
"""`Runner.run`, or anything else that stores a result and returns it."""


class Strategy(Protocol):
    """One search. Its state must follow from the results that it has taken, so that it can be replayed."""

    def plan(self, key: str) -> Plan: ...

    def take(self, key: str, result: Result) -> None: ...

    def choose(self, running: Sequence[str]) -> str | None:
        """What to try next, beside the runs under way; None to wait for them."""

    def matters(self, key: str) -> bool:
        """False cancels the runs of `key` that are under way."""
        return True

    def likely_after(self, key: str) -> list[str]:
        """The build specs that it is likely to ask for once a run of `key` has ended."""
        return []

    def is_settled(self) -> bool: ...


@dataclass(frozen=True)
class Trial:
    stage: str
    key: str
    result: Result
    reused: bool = False
    """It was in the store already."""


@dataclass(frozen=True)
class Budget:
    runs: int | None = None
    """Over the whole search, however often it is resumed. Reused results are free."""
    seconds: float | None = None
    """No run starts later than this after the driver did."""
    is_strict: bool = False
    """Runs that are still under way by then are stopped."""


class Watcher:
    """Is told what the driver does. `phase` is called from the runs' threads."""

    def started(self, key: str) -> None: ...

    def phase(self, key: str, name: str, detail: str) -> None: ...

    def dropped(self, key: str, why: str) -> None: ...

    def took(self, trial: Trial, strategy: Strategy, how: How) -> None: ...

    def switched_to_upstream(self, why: str) -> None: ...


class Driver:
    def __init__(
        self,
        run: Run,
        store: Path,
        journal: Journal,
        earlier: Earlier | None,
        *,
        width: int = 1,
        budget: Budget | None = None,
        watcher: Watcher | None = None,
        takes_infra_failures: bool = False,
    ) -> None:
        """A lost run is tried again, unless the strategy `takes_infra_failures`."""
        self._takes_infra_failures = takes_infra_failures
        self.trials: list[Trial] = []
        self.overdue: list[Trial] = []
        """The runs that were stopped because the time was up."""
        self.cancelled = 0
        self.ran_out = False
        """Whether the budget left a strategy unsettled."""
        self.journal = journal
        self.earlier = earlier
        self._run, self.store, self._width = run, store, width
        self._budget, self._watcher = budget or Budget(), watcher or Watcher()
        self._began = time.monotonic()
        self._running: dict[Future[Result], tuple[str, threading.Event]] = {}
        self._infra_failures = 0
        self._stage_suffix = ""

    def switch_to_upstream(self, why: str) -> None:
        """The stages that follow share the budget, but are journalled apart from the bundled backend's."""
        self._stage_suffix = ":upstream"
        self._watcher.switched_to_upstream(why)

    def drive(self, stage: str, strategy: Strategy, look_up: Iterable[str] = ()) -> None:
        """Until the strategy is settled or the budget is spent.

        Earlier results count at once for the keys in `look_up`, and for others when they are chosen.
        """
        self._replay(stage, strategy)
        for key in look_up:
            while self._reuse(stage, strategy, key):
                pass
        with ThreadPoolExecutor(self._width) as pool:
            try:
                self._fill(stage, strategy, pool)
                while self._running:
                    if self._collect(stage, strategy):
                        self._fill(stage, strategy, pool)
            finally:
                for _, cancel in self._running.values():
                    cancel.set()
                self._running.clear()
        self.ran_out |= not strategy.is_settled()

    def finish(self, file: str, answer: Record, outcome: str) -> None:
        """Stores the answer beside the journal, and ends the journal unless the budget ran out."""
        write_whole(self.journal.folder / file, answer.model_dump_json(indent=1) + "\n")
        if not self.ran_out:
            self.journal.append(End(outcome=outcome))

    def _replay(self, stage: str, strategy: Strategy) -> None:
        identities: dict[str, str] = {}
        for entry, ended_since in self.journal.runs(stage + self._stage_suffix):
            with contextlib.suppress(InputError):  # a result that is gone or damaged is run again
                result, plan = read_result(self.store / entry.run), strategy.plan(entry.key)
                identities[entry.key] = identities.get(entry.key) or run_identity(plan)
                # Whoever asks a finished search again may have fixed a node, or installed another build.
                is_stale = ended_since and (result.verdict == "untestable" or not is_resolved(plan))
                if result.identity == identities[entry.key] and not is_stale:
                    self._take(Trial(stage, entry.key, result, entry.reused), strategy, "replayed")

    def _take(self, trial: Trial, strategy: Strategy, how: How) -> None:
        if how != "replayed":
            stage = trial.stage + self._stage_suffix
            self.journal.append(Ran(stage=stage, key=trial.key, run=trial.result.id, reused=trial.reused))
        self.trials.append(trial)
        strategy.take(trial.key, trial.result)
        self._watcher.took(trial, strategy, how)

    def _reuse(self, stage: str, strategy: Strategy, key: str) -> bool:
        taken = {trial.result.id for trial in self.trials if trial.stage == stage}
        start = self.journal.start
        for result in self.earlier.matching(strategy.plan(key)) if self.earlier else ():
            if result.id not in taken and not (start.fresh and result.started < start.at):
                self._take(Trial(stage, key, result, reused=True), strategy, "reused")
                return True
        return False

    def _within_budget(self) -> bool:
        spent = sum(not trial.reused for trial in self.trials) + len(self._running)
        return (self._budget.runs is None or spent < self._budget.runs) and self.seconds_left() > 0

    def seconds_left(self) -> float:
        return (
            math.inf
            if self._budget.seconds is None
            else self._budget.seconds + self._began - time.monotonic()
        )

    def _fill(self, stage: str, strategy: Strategy, pool: ThreadPoolExecutor) -> None:
        while len(self._running) < self._width and not strategy.is_settled():
            key = strategy.choose([key for key, cancel in self._running.values() if not cancel.is_set()])
            if key is None:
                return
            if not self._reuse(stage, strategy, key):
                if not self._within_budget():
                    return
                self._start(key, strategy.plan(key).with_hints(next_builds=strategy.likely_after(key)), pool)

    def _start(self, key: str, plan: Plan, pool: ThreadPoolExecutor) -> None:
        def progress(name: str, detail: str, _began: float) -> None:
            self._watcher.phase(key, name, detail)

        cancel = threading.Event()
        self._watcher.started(key)
        self._running[pool.submit(self._run, plan, progress, cancel)] = (key, cancel)

    def _collect(self, stage: str, strategy: Strategy) -> bool:
        """Whether a run has ended."""
        done, _ = wait(self._running, timeout=1, return_when=FIRST_COMPLETED)
        is_late = self._budget.is_strict and self.seconds_left() <= 0
        for future in [future for future in self._running if future in done]:
            (key, cancel), result = self._running.pop(future), future.result()
            if cancel.is_set() and result.verdict == "untestable":
                if is_late:
                    self.overdue.append(Trial(stage, key, result))
                self.cancelled += 1
                self._watcher.dropped(
                    key, "cancelled: " + ("out of time" if is_late else "it no longer matters")
                )
            elif result.is_infra_failure and not self._takes_infra_failures:
                self._note_infra_failure(key, result)
            else:
                self._infra_failures = 0
                self._take(Trial(stage, key, result), strategy, "ran")
        for key, cancel in self._running.values():
            if is_late or (done and (strategy.is_settled() or not strategy.matters(key))):
                cancel.set()
        return bool(done)

    def _note_infra_failure(self, key: str, result: Result) -> None:
        assert result.failure
        self._infra_failures += 1
        self._watcher.dropped(key, result.failure.title)
        if self._infra_failures >= _MOST_INFRA_FAILURES + self._width - 1:
            raise UntestableError(
                f"{self._infra_failures} runs in a row were lost; the same command goes on from here\n"
                f"{result.failure.title}"
            )
