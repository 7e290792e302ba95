"""Compares tonight's runs of one scenario, backend and build with earlier nights."""

from collections.abc import Sequence
from typing import Any

from vrepro.judge.gates import Gate, Shift, StoredRun, gates_of
from vrepro.records import Result
from vrepro.scenario.schema import Gates
from vrepro.search.bisect.chooser import BisectVerdict
from vrepro.search.bisect.symptoms import SameFailure
from vrepro.search.sweep.known import KnownBug
from vrepro.search.sweep.past import Past
from vrepro.search.sweep.summary import Change, Findings, Kind, Remark

_NIGHTS_STILL_FLAKY = 7


def _signatures(runs: Sequence[StoredRun]) -> list[str | None]:
    """One a run; None for a pass."""
    return [run.result.failure.signature if run.result.failure else None for run in runs]


class Assessment:
    def __init__(
        self, runs: Sequence[StoredRun], past: Past, limits: Gates, known: Sequence[KnownBug]
    ) -> None:
        """`runs` holds no untestable run."""
        self.findings = Findings()
        self.wants_retry = False
        self._runs, self._past, self._known = runs, past, known
        self._against_baseline: list[Shift] = []
        self._judge_failures()
        for gate in gates_of(runs[-1], limits, [night[-1] for night in past.nights]):
            if measuring := list(filter(gate.is_measured, runs)):
                self._judge_gate(gate, measuring)
        self._notice_choices()

    @property
    def new_baseline(self) -> Result | None:
        """The first pass, or a clear gain. Accepting a run that is merely close would hide a slow decline."""
        shifts = self._against_baseline
        is_gain = bool(shifts) and not any(shift.is_worse for shift in shifts)
        is_clean = not any(_signatures(self._runs)) and not any(one.is_bad for one in self.findings.changes)
        return self._runs[-1].result if is_clean and (is_gain or not self._past.baseline) else None

    def _remark(self, run: StoredRun, title: str, **more: Any) -> Remark:
        result = run.result
        about = {"scenario": result.scenario, "profile": result.profile, "backend": result.backend}
        return Remark.model_validate(
            about | more | {"build": str(result.build), "run": result.id, "title": title}
        )

    def _add_change(self, kind: Kind, remark: Remark, since: StoredRun | None, **more: Any) -> None:
        before = {"since": since.result.id, "since_build": str(since.result.build)} if since else {}
        self.findings.changes.append(Change.model_validate(dict(remark) | before | more | {"change": kind}))

    def _is_listed(self, remark: Remark) -> bool:
        """Also gives the remark its links."""
        bugs = [bug for bug in self._known if bug.matches(remark)]
        remark.links = [link for bug in bugs for link in bug.links]
        return bool(bugs)

    def _judge_failures(self) -> None:
        tonight, nights = _signatures(self._runs), self._past.nights
        last_night = _signatures(nights[-1]) if nights else []
        recent = [_signatures(night) for night in nights[-_NIGHTS_STILL_FLAKY:]]
        flaky = {signature for night in recent if None in night for signature in night if signature}
        lately = [signature for night in (*recent, tonight) for signature in night]
        examples = {
            one.signature: (run, one)
            for night in (*nights, self._runs)
            for run in night
            if (one := run.result.failure)
        }
        for signature in sorted({*filter(None, tonight), *flaky}):
            run, failure = examples[signature]
            counted = lately if signature in flaky else tonight
            remark = self._remark(
                run,
                failure.title,
                signature=signature,
                kind=failure.kind,
                failed=counted.count(signature),
                tries=len(counted),
            )
            is_flaky = signature in flaky or None in tonight
            if not (self._is_listed(remark) or signature in flaky or signature in last_night):
                self._add_change("new_failure", remark, self._past.last_pass)
                self.wants_retry = True
            elif not is_flaky:
                self.findings.known.append(remark)
            if is_flaky:
                self.findings.flaky.append(remark)
        for run, failure in (examples[one] for one in dict.fromkeys(last_night) if one and one not in flaky):
            if any(SameFailure(failure).classify(now.result) != BisectVerdict.GOOD for now in self._runs):
                continue  # it is still there, or another failure hides it
            remark = self._remark(
                self._runs[-1], failure.title, signature=failure.signature, kind=failure.kind
            )
            self._is_listed(remark)
            self._add_change("fixed", remark, run)

    def _judge_gate(self, gate: Gate, runs: Sequence[StoredRun]) -> None:
        """Reports a metric change once. Later nights are compared with the last reported value."""

        def shift_from(old: StoredRun) -> Shift | None:
            shifts = [gate.shift(old, run) for run in runs]
            return shifts[-1] if all(shifts) and len({one.is_worse for one in shifts if one}) == 1 else None

        baseline = (
            self._past.baseline if self._past.baseline and gate.is_measured(self._past.baseline) else None
        )
        nights = (list(filter(gate.is_measured, night)) for night in self._past.since_baseline)
        reference = baseline
        for night in filter(None, nights):
            if not reference or all(gate.shift(reference, run) for run in night):
                reference = night[-1]
        against_baseline = shift_from(baseline) if baseline else None
        self._against_baseline += [against_baseline] if against_baseline else []
        if reference and (shift := shift_from(reference)):
            is_back = bool(baseline and not against_baseline and not gate.has_direction)
            remark = self._remark(
                runs[-1], f"{shift.title}, back to the baseline's" if is_back else shift.title
            )
            if shift.is_worse and not is_back and self._is_listed(remark):
                self.findings.known.append(remark)
                return
            kind: Kind = "regressed" if shift.is_worse and not is_back else "improved"
            self._add_change(kind, remark, reference, **shift.model_dump(exclude={"is_worse", "title"}))
            self.wants_retry |= gate.is_timing
        elif against_baseline and against_baseline.is_worse:
            remark = self._remark(runs[-1], f"since the baseline, {against_baseline.title}")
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
            self.findings.notices.append(self._remark(tonight, title))
