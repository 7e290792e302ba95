"""The strategy of a gate: run the checkout until its changed lines have run, and then its base."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from vrepro.judge.failures import failures_of, has_same
from vrepro.node.job.executed import Lines, read_lines
from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.search.driver import Strategy
from vrepro.search.gate.choice import Chooser
from vrepro.search.gate.needs import Need, handles_an_error, needs_two_servers
from vrepro.search.gate.platforms import is_rocms_own
from vrepro.search.gate.setups import COMPILE, DRY, MINI, Setup
from vrepro.search.lines.changed import Line
from vrepro.search.lines.source import own_lines

_TRIES_FOR_ROCM_FUNCTION, _TRIES_FOR_ROCM_BRANCH, _TRIES_OTHERWISE = 5, 3, 2
_MOST_RUNS_IN_VAIN = 12
_ON_THE_BASE = " (base)"
_FRAME = re.compile(r'File "[^"\n]*/(vllm/[^"\n]+)", line (\d+)')


@dataclass
class Comparison:
    """One set-up, on the checkout and on its base."""

    setup: Setup
    aims: list[Need]
    is_asked_for: bool = False
    """It counts whatever lines it runs."""
    head: Result | None = None
    base: Result | None = None
    lines: Lines = field(default_factory=dict)
    is_useful: bool = False
    crashed_in_diff: bool = False
    """The traceback passes through a changed line, and not one that is meant to raise."""

    @property
    def frames(self) -> list[tuple[str, int]]:
        """The files and lines of the checkout's failure, innermost first."""
        excerpt = self.head.failure.excerpt if self.head and self.head.failure else ""
        return [(file, int(number)) for file, number in reversed(_FRAME.findall(excerpt))]

    @property
    def passed(self) -> bool:
        return bool(self.head and self.head.verdict == "pass")

    @property
    def is_unfit(self) -> bool:
        """The base does no better, so the set-up says nothing about the diff."""
        if not (self.head and self.base) or self.passed or self.base.verdict == "pass" or self.is_asked_for:
            return False
        is_same = all(has_same(self.base, failure) for failure in failures_of(self.head))
        return is_same or not self.crashed_in_diff

    @property
    def blames_diff(self) -> bool:
        """A crash in a changed line is the diff's, even if the base then meets a gap of ours."""
        if not (self.head and self.base and self.head.verdict == "fail"):
            return False
        met_gap = self.base.verdict == "untestable" and not (self.base.is_infra_failure or self.is_unfit)
        return self.base.verdict == "pass" or (met_gap and self.crashed_in_diff)

    @property
    def counts(self) -> bool:
        if self.passed:
            return self.is_useful or self.is_asked_for
        return not self.is_unfit

    @property
    def vouches(self) -> bool:
        """Whether the lines that it executed were judged."""
        return bool(self.head and self.head.verdict != "untestable" and not self.is_unfit)

    def ran(self, line: Line) -> bool:
        return self.vouches and line.ran_in(self.lines, passed=self.passed)

    def meets(self, need: Need) -> bool:
        return (need.profile in (DRY, self.setup.profile) or not need.line.function) and self.ran(need.line)


def _place(need: Need) -> object:
    return need.profile, need.line.source, need.line.function


class Exploration(Strategy):
    def __init__(
        self,
        needs: Sequence[Need],
        chooser: Chooser,
        plan: Callable[[Setup, bool], Plan],
        learn: Callable[[Setup, Result, Lines, bool], object],
        store: Path,
        *,
        twin: Callable[[Setup], Setup | None],
        has_deadline: bool,
    ) -> None:
        """`plan` and `learn` are told whether a run is the base's. `twin` gives a set-up to run as well."""
        self.comparisons: dict[str, Comparison] = {}
        self._needs, self._chooser, self._plan, self._learn, self._store = needs, chooser, plan, learn, store
        self._twin, self._has_deadline = twin, has_deadline
        self._missed: dict[Need, list[Setup]] = defaultdict(list)
        self._hopeless: set[Need] = set()
        self._is_done = False

    def plan(self, key: str) -> Plan:
        return self._plan(self.comparisons[key.removesuffix(_ON_THE_BASE)].setup, key.endswith(_ON_THE_BASE))

    def take(self, key: str, result: Result) -> None:
        comparison, is_base = self.comparisons[key.removesuffix(_ON_THE_BASE)], key.endswith(_ON_THE_BASE)
        lines = read_lines(self._store / result.id)
        # A set-up that this diff mends stays in the index as one that passes.
        if result.verdict == "pass" or (is_base and comparison.head and not comparison.passed):
            self._learn(comparison.setup, result, lines, is_base)
        if is_base:
            comparison.base = result
            return
        wanted = [*comparison.aims, *self._open()]
        comparison.head, comparison.lines = result, lines
        comparison.is_useful = not comparison.aims or any(map(comparison.meets, wanted))
        changed = (
            need.line for need in self._needs if not isinstance(need.line.statement, ast.Raise | ast.Assert)
        )
        places = {(line.file, number) for line in changed for number in own_lines(line.statement)}
        comparison.crashed_in_diff = not places.isdisjoint(comparison.frames)
        for need in comparison.aims:
            self._missed[need].append(comparison.setup)  # It is looked at only while the need is open.

    def _open(self) -> list[Need]:
        return [need for need in self._needs if not any(one.meets(need) for one in self.comparisons.values())]

    def has_run(self, line: Line) -> bool:
        return any(one.ran(line) for one in self.comparisons.values())

    def has_entered(self, line: Line) -> bool:
        return any(one.vouches and line.was_entered_in(one.lines) for one in self.comparisons.values())

    def why_patched(self, line: Line) -> str | None:
        """Set if the described GPU may have put its own code in the place of the line's function."""
        if not line.function or self.has_entered(line):
            return None
        name = f"{line.file.removesuffix('.py').replace('/', '.')}.{line.source.scope_of(line.function)}"
        reasons = (one.head.patched.get(name) for one in self.comparisons.values() if one.head)
        return next(filter(None, reasons), None)

    @property
    def found_failure(self) -> bool:
        """Of the checkout alone. The user has a bug to fix then, so nothing more is run."""
        return any(one.blames_diff for one in self.comparisons.values())

    @property
    def gave_up(self) -> bool:
        in_vain = (one for one in self.comparisons.values() if one.head and not one.counts)
        return not self._has_deadline and len(list(in_vain)) >= _MOST_RUNS_IN_VAIN

    def _tries_for(self, need: Need) -> int:
        if need.is_optional or handles_an_error(need.line):
            return 0
        if need.profile == MINI and not (self.has_run(need.line) or needs_two_servers(need.line)):
            return 0
        is_plain = need.profile == MINI or not (need.line.function and is_rocms_own(need.line))
        if is_plain or self.why_patched(need.line):
            return _TRIES_OTHERWISE
        return _TRIES_FOR_ROCM_BRANCH if self.has_entered(need.line) else _TRIES_FOR_ROCM_FUNCTION

    def _from_index(self, needs: Sequence[Need], tried: Collection[Setup]) -> Comparison | None:
        for profile in (COMPILE, DRY, MINI):
            fresh = [need for need in needs if need.profile == profile and not self._missed[need]]
            # Where a dry run was expected to get to a line and did not, a miniature will not either.
            fresh = [one for one in fresh if self.has_run(one.line) or not self._missed[Need(one.line, DRY)]]
            if fresh and (found := self._chooser.known(fresh, tried)):
                return Comparison(*found)
        return None

    def _guess_for(self, need: Need, tried: Collection[Setup]) -> Setup | None:
        """A guess that the index knows to be wrong uses up a try, so a second gate repeats no search."""
        missed = self._missed[need]
        while len(missed) < self._tries_for(need) and need not in self._hopeless:
            if not (setup := self._chooser.guess(need, {*tried, *missed}, missed)):
                self._hopeless.add(need)
            elif self._chooser.is_known_miss(need, setup):
                missed.append(setup)
            else:
                return setup
        return None

    def _guessed(self, needs: Sequence[Need], tried: Collection[Setup]) -> Comparison | None:
        def turn(need: Need) -> tuple[int, bool, bool]:
            return len(self._missed[need]), not is_rocms_own(need.line), not need.line.function

        for need in sorted(needs, key=turn):
            if setup := self._guess_for(need, tried):
                return Comparison(setup, [one for one in self._open() if _place(one) == _place(need)])
        return None

    def _imports(self, needs: Sequence[Need], tried: Collection[Setup]) -> Comparison | None:
        """For a file that no server imported, such as one for a GPU that cannot be described."""
        for line in (need.line for need in needs if not (need.line.function or self.has_entered(need.line))):
            if (setup := self._chooser.importing(line.file)) and setup not in tried:
                return Comparison(setup, [need for need in needs if need.line.file == line.file])
        return None

    def _last_resorts(self, tried: Collection[Setup]) -> Iterator[Comparison]:
        """Once no line is left to aim at."""
        counting = [one.setup for one in self.comparisons.values() if one.counts]
        if not counting and (passed := next((one for one in self.comparisons.values() if one.passed), None)):
            passed.is_useful = True  # It still shows that the checkout serves a model as its base does.
            counting.append(passed.setup)
        if not counting and not self.gave_up and (setup := self._chooser.any_setup(tried)):
            yield Comparison(setup, [])
        for twin in filter(None, map(self._twin, counting)):
            if twin not in tried:
                yield Comparison(twin, [], is_asked_for=True)

    def _next(self) -> Comparison | None:
        under_way = [one for one in self.comparisons.values() if not one.head or not (one.passed or one.base)]
        if any(one.head for one in under_way):  # It failed, and the base will tell whose fault that is.
            return None
        aimed = {need for one in under_way for need in one.aims}
        busy = {need.line.file for need in aimed}  # A run that is under way may get to more of its file.
        tried = {one.setup for one in self.comparisons.values()}
        needs = [] if self.gave_up else [need for need in self._open() if need not in aimed]
        idle = [need for need in needs if need.line.file not in busy]
        found = (
            self._from_index([need for need in needs if not need.is_fallback], tried)
            or self._guessed([need for need in idle if not need.is_fallback], tried)
            or self._from_index(idle, tried)
            or self._guessed(idle, tried)
            or self._imports([need for need in self._open() if need.line.file not in busy], tried)
        )
        if found:
            return found
        return None if under_way else next(self._last_resorts(tried), None)

    def choose(self, running: Sequence[str]) -> str | None:
        def bases(is_wanted: Callable[[Comparison], object]) -> Iterator[str]:
            keys = (
                key + _ON_THE_BASE for key, one in self.comparisons.items() if not one.base and is_wanted(one)
            )
            return (key for key in keys if key not in running)

        lost = (key for key, one in self.comparisons.items() if not one.head and key not in running)
        # Under a deadline each comparison is finished first, or the time could end with none.
        urgent = bases(lambda one: one.head and (not one.passed or (self._has_deadline and one.counts)))
        if key := next(chain(urgent, lost), None):
            return key
        if comparison := self._next():
            self.comparisons[key := str(comparison.setup)] = comparison
            return key
        # With a core to spare, the base of a run that is still under way starts too.
        key = next(chain(bases(lambda one: one.head and one.counts), bases(lambda one: not one.head)), None)
        self._is_done = not key and not running
        return key

    def matters(self, key: str) -> bool:
        """A set-up that ran no line may still be the only one, which `_last_resorts` then keeps."""
        comparison = self.comparisons[key.removesuffix(_ON_THE_BASE)]
        return comparison.counts or not any(one.head and one.counts for one in self.comparisons.values())

    def is_settled(self) -> bool:
        return self._is_done or self.found_failure
