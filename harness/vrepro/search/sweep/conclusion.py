"""Fills a sweep's document from its runs."""

from collections.abc import Collection, Sequence
from pathlib import Path

from vrepro.records import Result, hardware_in
from vrepro.redaction import redact
from vrepro.search.sweep.cells import SweepCell
from vrepro.search.sweep.changes import Assessment
from vrepro.search.sweep.comparison import Comparison
from vrepro.search.sweep.culprits import Culprits
from vrepro.search.sweep.known import KnownBug
from vrepro.search.sweep.past import observe
from vrepro.search.sweep.summary import Findings, Kind, Remark, Sweep, Tested, verdict_of

_ORDER: tuple[Kind, ...] = ("new_failure", "fixed", "regressed", "improved")
_TIME_WAS_UP = "the sweep's time was up; raise --max-time"


def tested(cell: SweepCell, asked: str, spec: str, runs: Sequence[Result]) -> Tested:
    return Tested(
        scenario=cell.plan.scenario.name,
        profile=cell.plan.profile,
        backend=cell.plan.scenario.backend,
        build=str(runs[-1].build) if runs else spec,
        runs=[run.id for run in runs],
        seconds=sum(run.seconds for run in runs),
        asked=redact(asked),
        verdict=verdict_of(runs),
        dry=bool(cell.plan.scenario.dry),
        hardware=runs[-1].hardware.key if runs and runs[-1].hardware.device else None,
    )


class Conclusion:
    def __init__(
        self, cells: list[SweepCell], store: Path, comparison: Comparison, known: Sequence[KnownBug]
    ) -> None:
        self._cells = {cell.key: cell for cell in cells}
        self._store, self._comparison, self._known = store, comparison, known

    def _assess(self, key: str, results: list[Result]) -> Assessment | None:
        runs = [observe(self._store, result) for result in results if result.verdict != "untestable"]
        cell = self._cells[key]
        if not (runs and (reference := self._comparison.reference(cell, runs[0].result))):
            return None
        assessment = Assessment(runs, reference.past_of, cell.plan.scenario.gates, self._known)
        assessment.findings.notices += reference.notices
        return assessment

    def wants_retry(self, key: str, results: list[Result]) -> bool:
        return bool((assessment := self._assess(key, results)) and assessment.wants_retry)

    def fill(
        self,
        sweep: Sweep,
        results: dict[str, list[Result]],
        unfinished: Collection[str],
        culprits: Culprits | None,
    ) -> None:
        """`unfinished` holds the cells that wanted another run when the time was up."""
        has_tested, has_gap = False, False
        for key, cell in self._cells.items():
            runs = results[key]
            sweep.cells.append(row := tested(cell, cell.build, sweep.builds[redact(cell.build)], runs))
            assessment, shortfall = self._assess(key, runs), self._comparison.shortfall(cell, runs)
            is_late = key in unfinished and not assessment
            if shortfall or not assessment:
                stop = runs[-1].failure if runs and row.verdict == "untestable" else None
                reasons = [
                    f"{'stopped' if runs else 'not run'}: {_TIME_WAS_UP}"
                    if is_late
                    else stop.title
                    if stop
                    else None,
                    shortfall,
                ]
                about = row.model_dump(include={"scenario", "profile", "backend", "build"})
                title = "; ".join(filter(None, reasons))
                sweep.untestable.append(Remark(**about, run=runs[-1].id if runs else None, title=title))
            has_tested, has_gap = has_tested or bool(assessment), has_gap or is_late or bool(shortfall)
            if assessment:
                self._take(sweep, cell, assessment, culprits)
        sweep.changes.sort(key=lambda change: (_ORDER.index(change.change), change.signature or ""))
        if any(change.is_bad for change in sweep.changes):
            sweep.outcome = "worse"
        elif has_tested and not has_gap:
            sweep.outcome = "no_worse"
        sweep.hardware = hardware_in(run for runs in results.values() for run in runs)

    def _take(self, sweep: Sweep, cell: SweepCell, assessment: Assessment, culprits: Culprits | None) -> None:
        for name in Findings.model_fields:
            getattr(sweep, name).extend(getattr(assessment.findings, name))
        if sweep.purpose == "night" and (baseline := assessment.new_baseline):
            sweep.accepted.append(baseline.id)
        if culprits:
            for change in assessment.findings.changes:
                culprits.add_to(change, cell)
