"""Judges the runs of one scenario, backend and build. Only the list of known bugs excuses anything."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import pairwise, takewhile
from typing import Any

from vrepro.judge.failures import failures_of, has_same, shows
from vrepro.judge.gates import Gate, Shift, StoredRun, gates_of, work_gates
from vrepro.nights.history import Past
from vrepro.nights.known import KnownBugs
from vrepro.nights.summary import NOT_COMPARED, Change, Findings, Kind, Remark, remark_on
from vrepro.records import Failure, Result
from vrepro.scenario.identity import WHOLE
from vrepro.scenario.schema import Gates

_NIGHTS_STILL_FLAKY = 7


def _failures(runs: Iterable[StoredRun]) -> list[tuple[StoredRun, Failure]]:
    """Each distinct failure, with the last run that showed it."""
    found = {failure.signature: (run, failure) for run in runs for failure in failures_of(run.result)}
    return [found[signature] for signature in sorted(found)]


def _sightings(runs: Iterable[StoredRun], failure: Failure) -> list[bool | None]:
    return [has_same(run.result, failure) for run in runs]


def _is_flaky(runs: Sequence[StoredRun], failure: Failure) -> bool:
    return {True, False} <= set(_sightings(runs, failure))


class Assessment:
    def __init__(
        self, runs: Sequence[StoredRun], past: Past, limits: Gates, known: KnownBugs, *, is_gate: bool
    ) -> None:
        """In a gate, `past` holds the runs of the other build as one night."""
        self.findings = Findings()
        self.wants_retry = False
        self._runs, self._past, self._known, self._is_gate = runs, past, known, is_gate
        self._recent = past.nights[-_NIGHTS_STILL_FLAKY:]
        self._has_gain = self._has_loss = False
        for run, failure in _failures(runs):
            self._judge_failure(run, failure)
        self._label_absent_failures()
        alike = [night[-1] for night in past.nights if past.is_alike(night[-1], WHOLE)]
        for gate in gates_of(runs[-1], limits, alike, past.baselines):
            self._judge_gate(gate)
        self._notice_choices()
        self._notice_work(limits.work)

    @property
    def new_baseline(self) -> Result | None:
        """The first sound run, or a clear gain. Accepting a close run would hide a slow decline."""
        findings, last = self.findings, self._runs[-1].result
        if findings.is_worse or not findings.is_whole or self._has_loss or last.verdict == "untestable":
            return None
        baseline = next(iter(self._baselines(WHOLE)), None)
        # A line gets its own baseline on its second night. Otherwise each new line would reset the bar.
        is_wanted = not baseline or (self._past.is_established and baseline.result.id not in self._past.own)
        return last if is_wanted or self._has_gain else None

    def _add_change(self, kind: Kind, remark: Remark, since: StoredRun | None, **more: Any) -> None:
        before = {"since": since.result.id, "since_build": str(since.result.build)} if since else {}
        self.findings.changes.append(Change.model_validate(dict(remark) | before | more | {"change": kind}))

    def _first_seen(self, runs: Sequence[StoredRun], remark: Remark) -> datetime:
        recorded = (self._past.first_seen.get((run.result.id, remark.key)) for run in runs)
        return next(filter(None, recorded), runs[0].result.started)

    def _remark(self, run: StoredRun, failure: Failure) -> Remark:
        """A flake is counted over the recent nights too."""
        has_flaked = any(_is_flaky(night, failure) for night in self._recent)
        earlier = [one for night in self._recent for one in night] if has_flaked else []
        seen = _sightings([*earlier, *self._runs], failure)
        return remark_on(run.result, failure, failed=seen.count(True), tries=len(seen))

    def _judge_failure(self, run: StoredRun, failure: Failure) -> None:
        findings, nights, remark = self.findings, self._past.nights, self._remark(run, failure)
        is_steady = False not in _sightings(self._runs, failure)
        flakes = [night for night in self._recent if _is_flaky(night, failure)]
        streak = list(takewhile(lambda night: True in _sightings(night, failure), reversed(nights)))
        free = [night[-1] for night in nights if set(_sightings(night, failure)) == {False}]
        # A flaky failure that now shows in every try is reported as new.
        is_old = (streak and not _is_flaky(streak[0], failure)) or (flakes and not is_steady)
        # An entry may outlive its bug, and must not let a pull request bring the bug back.
        is_brought_in = self._is_gate and is_steady and free and not streak
        if not is_steady:
            findings.flaky.append(remark)
        if self._known.excuses(remark, failure) and not is_brought_in:
            findings.known.append(remark)
        elif self._is_gate and (is_old or not nights):
            where = "fails on both builds, so nothing past it was checked: " if nights else "fails: "
            findings.untestable.append(remark.model_copy(update={"title": where + remark.title}))
        elif is_old:
            remark.first_seen = self._first_seen(streak[-1] if streak else flakes[0], remark)
            findings.standing.append(remark)
        else:
            passed = [one for one in self._past.baselines if not one.result.failure]
            self._add_change("new_failure", remark, next(iter([*free[::-1], *passed]), None))
            self.wants_retry = True

    def _label_absent_failures(self) -> None:
        for run, failure in _failures(run for night in self._recent for run in night):
            if True in _sightings(self._runs, failure):
                continue
            if any(_is_flaky(night, failure) for night in self._recent):
                self.findings.flaky.append(self._remark(run, failure))
            # Another failure may hide it.
            elif run in self._recent[-1] and all(shows(now.result, failure) is False for now in self._runs):
                self._add_change("fixed", remark_on(self._runs[-1].result, failure), run)

    def _baselines(self, part: str) -> list[StoredRun]:
        return [run for run in self._past.baselines if self._past.is_alike(run, part)]

    def _judge_gate(self, gate: Gate) -> None:
        baselines, last = self._baselines(gate.part), self._runs[-1].result
        if not (runs := list(filter(gate.is_measured, self._runs))):
            if baselines and gate.is_measured(baselines[0]) and not last.failure:
                self._add_gap(remark_on(last, f"{gate.name} is no longer measured", metric=gate.name))
        elif measuring := list(filter(gate.is_measured, baselines)):
            self._compare(gate, runs, self._last_to_move(gate, measuring))
        else:
            self._has_gain = True

    def _last_to_move(self, gate: Gate, baselines: Sequence[StoredRun]) -> StoredRun:
        """A run that was accepted for another metric's gain must not lower the bar for this one."""
        for newer, older in pairwise(baselines):
            is_comparable = (
                older.result.id in self._past.own and older.result.fixtures == newer.result.fixtures
            )
            if not is_comparable or newer.is_accepted_by_user or gate.shift(older, newer):
                return newer
        return baselines[-1]

    def _add_gap(self, remark: Remark) -> None:
        self._has_loss = True
        self._known.excuses(remark)
        self.findings.untestable.append(remark)

    def _compare(self, gate: Gate, runs: Sequence[StoredRun], baseline: StoredRun) -> None:
        """A loss is measured from the baseline, and is new if it differs from the last reported value."""

        def shift_from(old: StoredRun) -> Shift | None:
            shifts = [gate.shift(old, run) for run in runs]
            return shifts[-1] if all(shifts) and len({one.is_worse for one in shifts if one}) == 1 else None

        def remark_of(shift: Shift, title: str = "{}") -> Remark:
            return remark_on(runs[-1].result, title.format(shift.title), metric=shift.metric)

        reported = baseline
        for night in self._past.nights:
            later = [run for run in night if run.result.started > baseline.result.started]
            alike = [run for run in later if self._past.is_alike(run, gate.part) and gate.is_measured(run)]
            if alike and all(gate.shift(reported, run) for run in alike):
                reported = alike[-1]
        whole, step = shift_from(baseline), shift_from(reported)
        loss = whole if whole and whole.is_worse else None
        has_other_fixtures = gate.needs_same_fixtures and baseline.result.fixtures != runs[-1].result.fixtures
        self._has_loss |= bool(loss)
        self._has_gain |= bool(whole and not loss) or has_other_fixtures
        self.wants_retry |= gate.is_timing and bool(whole or step)
        if gate.is_coverage or has_other_fixtures:
            if loss:
                why = "{}" if gate.is_coverage else "{}, but vrepro's own weights or variables changed too"
                self._add_gap(remark_of(loss, why))
        elif loss and self._known.excuses(remark := remark_of(loss)):
            self.findings.known.append(remark)
        elif loss and step and step.is_worse:
            self._add_change("regressed", remark_of(step), reported, **step.details)
        else:
            if step and not (step.is_worse and gate.has_direction):
                title = "{}, back to the baseline's" if step.is_worse else "{}"
                self._add_change("improved", remark_of(step, title), reported, **step.details)
            if loss:
                remark = remark_of(loss)
                self.findings.standing.append(remark)
                remark.first_seen = self._first_seen([reported], remark)

    def _notice_work(self, tolerance: float) -> None:
        """Growth within the tolerance is no failure, but it is still told."""
        pair = [*self._baselines(WHOLE)[:1], self._runs[-1]]
        for exact, lenient in zip(work_gates(0), work_gates(tolerance), strict=True):
            shift = exact.shift(*pair) if len(list(filter(exact.is_measured, pair))) == 2 else None
            if shift and shift.is_worse and not lenient.shift(*pair):
                self.findings.notices.append(remark_on(pair[-1].result, shift.title, metric=shift.metric))

    def _notice_choices(self) -> None:
        tonight, nights = self._runs[-1].result, self._past.nights
        if tonight.verdict == "untestable":
            return
        if nights and not (self._baselines(WHOLE) or self._past.is_alike(nights[-1][-1], WHOLE)):
            title = "the scenario or its model changed, so the parts that it touches get a new baseline"
            self.findings.notices.append(remark_on(tonight, title, kind=NOT_COMPARED))
        earlier = [*(run for night in reversed(nights) for run in night), *self._past.baselines]
        served = (run.result for run in earlier if run.result.choices and self._past.is_alike(run, WHOLE))
        if not (before := next(served, None)):
            return
        old, new = before.choices, tonight.choices
        # Not every build logs every choice, and a run that failed may not have got as far as an op.
        roles = old.keys() & new.keys()
        if not (before.failure or tonight.failure):
            roles |= {*before.ops, *tonight.ops}
        if moved := [role for role in sorted(roles) if old.get(role) != new.get(role)]:
            title = "; ".join(
                f"{role}: {old.get(role, 'nothing')} → {new.get(role, 'nothing')}" for role in moved
            )
            self.findings.notices.append(remark_on(tonight, title))
