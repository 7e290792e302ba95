"""What earlier nights saw of a scenario. Runs made by hand or by a bisect are not nights."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from pathlib import Path

from vrepro.errors import InputError
from vrepro.judge.gates import StoredRun
from vrepro.nights.summary import Remark, Tested, finished_nights
from vrepro.records import ACCEPTED_FILE, Night, Result
from vrepro.scenario import Scenario
from vrepro.scenario.identity import conduct_of, content_of
from vrepro.store.folders import read_records, read_result, read_scenario
from vrepro.store.index import Entry, Index
from vrepro.store.lines import Line

_NIGHTS_REMEMBERED = 30


def observe(store: Path, result: Result) -> StoredRun:
    return StoredRun(result, lambda name: read_records(store / result.id / name))


@dataclass(frozen=True)
class Past:
    """The earlier nights and baselines of one scenario, on one hardware and line of builds."""

    nights: list[list[StoredRun]]
    """Oldest first, each with the runs that could be tested."""
    baselines: list[StoredRun]
    """In order of preference: this line's, newest first, and then other lines'."""
    is_alike: Callable[[StoredRun, str], bool] = lambda run, part: True
    """Whether a part of the scenario is unchanged since a run; see `conduct_of`."""
    own: frozenset[str] = frozenset()
    """The ids of this line's baselines, and of those that a person accepted for every line."""
    is_established: bool = False
    """The line has had a night."""
    first_seen: Mapping[tuple[str | None, str], datetime] = field(default_factory=dict)
    """By run, and by signature or metric. Prune may have taken the night that it names."""


class History:
    def __init__(self, index: Index) -> None:
        self._store, self._sweeps = index.store, finished_nights(index.store)
        self._reported = {run for sweep in self._sweeps for cell in sweep.cells for run in cell.runs}
        standing = (remark for sweep in self._sweeps for remark in sweep.standing)
        self._first_seen = {(one.run, one.key): one.first_seen for one in standing if one.first_seen}
        self._entries: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in index.entries():
            if entry.verdict != "untestable" and (entry.sweep or entry.accepted):
                self._entries[entry.scenario, entry.backend].append(entry)
        self._unread = index.unread()
        self._observed, self._conducts = cache(self._observe), dict[str | None, dict[str, str]]()

    def tested(self, scenario: Scenario) -> list[Entry]:
        """The runs of every night, whatever their profile, hardware and build."""
        return [entry for entry in self._entries[scenario.name, scenario.backend] if entry.sweep]

    def damaged_baselines(self, scenario: Scenario) -> list[Path]:
        marks = self._store.glob(f"????????-??????-{scenario.name}-??????/{ACCEPTED_FILE}")
        return [mark.parent for mark in marks if mark.parent.name in self._unread]

    def last_gaps(self, cell: Tested) -> list[Remark] | None:
        """What the last night could not test of this scenario. None if no night had the scenario."""
        alike = [
            (one.asked == cell.asked, sweep, one)
            for sweep in reversed(self._sweeps)
            for one in sweep.cells
            if (one.scenario, one.backend) == (cell.scenario, cell.backend)
        ]
        if not alike:
            return None
        _, sweep, last = max(alike, key=lambda found: found[0])
        return list(filter(last.is_subject_of, sweep.untestable))

    def _observe(self, run: str) -> StoredRun | None:
        try:
            return observe(self._store, read_result(self._store / run))
        except InputError:  # pruned meanwhile
            return None

    def _runs(self, entries: Iterable[Entry]) -> list[StoredRun]:
        return [run for entry in entries if (run := self._observed(entry.id))]

    def _conduct(self, result: Result) -> dict[str, str]:
        if result.content not in self._conducts:
            self._conducts[result.content] = {}
            with contextlib.suppress(InputError):
                scenario = read_scenario(self._store / result.id)
                # The digests differ if the miniature or config has changed, since a run stores neither.
                if content_of(scenario) == result.content:
                    self._conducts[result.content] = conduct_of(scenario)
        return self._conducts[result.content]

    def _likeness(self, scenario: Scenario) -> Callable[[StoredRun, str], bool]:
        content, conduct = content_of(scenario), conduct_of(scenario)
        return lambda run, part: (
            run.result.content == content or self._conduct(run.result).get(part) == conduct.get(part, "")
        )

    def past(self, scenario: Scenario, tonight: Result, night: Night, line: Line, *, has_peers: bool) -> Past:
        """If the sweep has several builds (`has_peers`), each is compared only with its own past."""

        def is_own(entry: Entry) -> bool:
            return entry.line == line and (entry.asked_build == night.build or not has_peers)

        def is_kin(entry: Entry) -> bool:
            return bool(entry.line and entry.line.family == line.family)

        def merit(entry: Entry) -> tuple[int, int, str | None]:
            if is_own(entry) or not entry.line:  # A run that was made by hand serves every line.
                return 2, 0, entry.accepted
            return (1, 0, entry.accepted) if is_kin(entry) else (0, lengths[entry.line], entry.accepted)

        setting = (tonight.profile, tonight.hardware.key)
        series = [
            one
            for one in self._entries[scenario.name, scenario.backend]
            if (one.profile, one.hardware) == setting
        ]
        reported = [entry for entry in series if entry.id in self._reported]
        own, lengths = list(filter(is_own, reported)), Counter(entry.line for entry in reported)
        nights: dict[tuple[str | None, str | None], list[Entry]] = defaultdict(list)
        for entry in own or filter(is_kin, reported):
            nights[entry.sweep, entry.asked_build].append(entry)
        accepted = sorted((entry for entry in series if entry.accepted), key=merit, reverse=True)
        return Past(
            nights=list(filter(None, map(self._runs, list(nights.values())[-_NIGHTS_REMEMBERED:]))),
            baselines=self._runs(accepted),
            is_alike=self._likeness(scenario),
            own=frozenset(entry.id for entry in accepted if merit(entry)[0] == 2),
            is_established=bool(own),
            first_seen=self._first_seen,
        )

    def baseline_answers(self, scenario: Scenario, profile: str) -> dict[str, dict[str, dict[str, bool]]]:
        """By hardware and step: which node the run gets is not known yet.

        They only let an eval stop early, so the answers on which all lines of builds agree will do.
        """
        entries, is_alike = self._entries[scenario.name, scenario.backend], self._likeness(scenario)
        accepted = [entry for entry in entries if entry.accepted and entry.profile == profile]
        answers: dict[str, dict[str, dict[str, bool]]] = defaultdict(dict)
        for step in (name for name, step in scenario.named_steps.items() if step.eval):
            by_line: dict[str, dict[Line | None, dict[str, bool]]] = defaultdict(dict)
            for entry in sorted(accepted, key=lambda entry: entry.accepted or ""):
                if (run := self._observed(entry.id)) and is_alike(run, step):
                    by_line[entry.hardware][entry.line] = run.answers(step)
            for hardware, (first, *others) in ((key, lines.values()) for key, lines in by_line.items()):
                agreed = (pair for pair in first.items() if all(pair in one.items() for one in others))
                answers[hardware][step] = dict(agreed)
        return dict(answers)
