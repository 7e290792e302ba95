"""Compares tonight's runs of one scenario, backend and build with earlier nights."""

from collections.abc import Sequence
from typing import Any

from vrepro.judge.failures import failures_of, has_same, shows
from vrepro.judge.gates import Gate, Shift, StoredRun, gates_of
from vrepro.records import Failure, Result
from vrepro.redaction import redact
from vrepro.scenario.identity import WHOLE
from vrepro.scenario.schema import Gates
from vrepro.search.sweep.known import KnownBug
from vrepro.search.sweep.past import Past, PastOf
from vrepro.search.sweep.summary import Change, Findings, Kind, Remark, remark_on

_NIGHTS_STILL_FLAKY = 7


def _failures(runs: Sequence[StoredRun]) -> dict[str, tuple[StoredRun, Failure]]:
    """By signature, each with the last run that had it."""
    return {failure.signature: (run, failure) for run in runs for failure in failures_of(run.result)}


def _sightings(runs: Sequence[StoredRun], failure: Failure) -> list[bool | None]:
    return [has_same(run.result, failure) for run in runs]


class Assessment:
    def __init__(
        self, runs: Sequence[StoredRun], past_of: PastOf, limits: Gates, known: Sequence[KnownBug]
    ) -> None:
        """`runs` holds no untestable run."""
        self.findings = Findings()
        self.wants_retry = False
        self._runs, self._past, self._known = runs, past_of(WHOLE), known
        self._against_baseline: list[Shift] = []
        self._judge_failures()
        for gate in gates_of(runs[-1], limits, [night[-1] for night in self._past.nights]):
            if measuring := list(filter(gate.is_measured, runs)):
                self._judge_gate(gate, measuring, past_of(gate.part))
        self._notice_choices()

    @property
    def new_baseline(self) -> Result | None:
        """The first pass, or a clear gain. Accepting a run that is merely close would hide a slow decline."""
        shifts = self._against_baseline
        is_worse = any(shift.is_worse for shift in shifts) or any(one.is_bad for one in self.findings.changes)
        is_wanted = shifts or not self._past.has_own_baseline
        return self._runs[-1].result if is_wanted and not (is_worse or _failures(self._runs)) else None

    def _add_change(self, kind: Kind, remark: Remark, since: StoredRun | None, **more: Any) -> None:
        before = {"since": since.result.id, "since_build": str(since.result.build)} if since else {}
        self.findings.changes.append(Change.model_validate(dict(remark) | before | more | {"change": kind}))

    def _is_listed(self, remark: Remark, *other_signatures: str) -> bool:
        """Also gives the remark its links."""
        bugs = [bug for bug in self._known if bug.matches(remark, other_signatures)]
        remark.links = [redact(link) for bug in bugs for link in bug.links]
        return bool(bugs)

    def _failure_remark(self, run: StoredRun, failure: Failure, **more: Any) -> tuple[Remark, bool]:
        """Also says whether it is a known bug."""
        remark = remark_on(run.result, failure.title, signature=failure.signature, kind=failure.kind, **more)
        return remark, self._is_listed(remark, *failure.signatures)

    def _judge_failures(self) -> None:
        nights = self._past.nights[-_NIGHTS_STILL_FLAKY:]
        last_night = nights[-1] if nights else []
        flaky = {
            signature: example
            for night in nights
            for signature, example in _failures(night).items()
            if False in _sightings(night, example[1])
        }
        tonight = _failures(self._runs)
        for signature, (run, failure) in sorted((flaky | tonight).items()):
            now, before = _sightings(self._runs, failure), _sightings(last_night, failure)
            counted = [*(seen for night in nights for seen in _sightings(night, failure)), *now]
            counted = counted if signature in flaky else now
            remark, is_listed = self._failure_remark(
                run, failure, failed=counted.count(True), tries=len(counted)
            )
            is_steady, was_steady = (True in seen and False not in seen for seen in (now, before))
            is_the_usual_flake = signature in flaky and not is_steady
            if signature in tonight and not (is_listed or was_steady or is_the_usual_flake):
                free = [night[-1] for night in nights if set(_sightings(night, failure)) == {False}]
                self._add_change("new_failure", remark, free[-1] if free else self._past.last_pass)
                self.wants_retry = True
            elif is_steady:
                self.findings.known.append(remark)
            if not is_steady:
                self.findings.flaky.append(remark)
        for signature, (run, failure) in _failures(last_night).items():
            # Another failure may hide it.
            if signature not in flaky and all(shows(now.result, failure) is False for now in self._runs):
                self._add_change("fixed", self._failure_remark(self._runs[-1], failure)[0], run)

    def _judge_gate(self, gate: Gate, runs: Sequence[StoredRun], past: Past) -> None:
        """Reports a metric change once. Later nights are compared with the last reported value."""

        def shift_from(old: StoredRun) -> Shift | None:
            shifts = [gate.shift(old, run) for run in runs]
            return shifts[-1] if all(shifts) and len({one.is_worse for one in shifts if one}) == 1 else None

        baseline = past.baseline if past.baseline and gate.is_measured(past.baseline) else None
        nights = (list(filter(gate.is_measured, night)) for night in past.since_baseline)
        reference = baseline
        for night in filter(None, nights):
            if not reference or all(gate.shift(reference, run) for run in night):
                reference = night[-1]
        against_baseline = shift_from(baseline) if baseline else None
        self._against_baseline += [against_baseline] if against_baseline else []
        if reference and (shift := shift_from(reference)):
            is_back = bool(baseline and not against_baseline and not gate.has_direction)
            remark = remark_on(
                runs[-1].result, f"{shift.title}, back to the baseline's" if is_back else shift.title
            )
            if shift.is_worse and not is_back and self._is_listed(remark):
                self.findings.known.append(remark)
                return
            kind: Kind = "regressed" if shift.is_worse and not is_back else "improved"
            self._add_change(kind, remark, reference, **shift.model_dump(exclude={"is_worse", "title"}))
            self.wants_retry |= gate.is_timing
        elif against_baseline and against_baseline.is_worse:
            remark = remark_on(runs[-1].result, f"since the baseline, {against_baseline.title}")
            self._is_listed(remark)
            self.findings.known.append(remark)

    def _notice_choices(self) -> None:
        tonight = self._runs[-1]
        served = [run for night in self._past.nights for run in night if run.result.choices]
        if not (before := served[-1] if served else self._past.baseline):
            return
        old, new = before.result.choices, tonight.result.choices
        # Not every build logs every choice, and a run that failed may not have got as far as an op.
        roles = old.keys() & new.keys()
        if not (before.result.failure or tonight.result.failure):
            roles |= {*before.result.ops, *tonight.result.ops}
        if moved := [role for role in sorted(roles) if old.get(role) != new.get(role)]:
            title = "; ".join(
                f"{role}: {old.get(role, 'nothing')} → {new.get(role, 'nothing')}" for role in moved
            )
            self.findings.notices.append(remark_on(tonight.result, title))
