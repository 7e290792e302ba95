"""Fills a sweep's document from its runs. It is green only if all ran, and all that failed is listed."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from vrepro.judge.failures import gaps_of
from vrepro.nights.assessment import Assessment
from vrepro.nights.history import History, Past, observe
from vrepro.nights.known import KnownBugs
from vrepro.nights.summary import NOT_COMPARED, Findings, Kind, Remark, Sweep, Tested, remark_on, tested
from vrepro.records import Night, Result, hardware_in
from vrepro.redaction import redact
from vrepro.runs import Runner
from vrepro.runs.plan import LARGEST_FIRST
from vrepro.search.sweep.cells import SweepCell, SweepSelection, without_patch_options
from vrepro.search.sweep.culprits import Culprits
from vrepro.store.lines import line_of

_TIME_WAS_UP = "the sweep's time was up; raise --max-time"


def _tested(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if result.verdict != "untestable"]


@dataclass(frozen=True)
class Conclusion:
    selection: SweepSelection
    cells: Mapping[str, SweepCell]
    runner: Runner
    known: KnownBugs
    history: History
    nights: Mapping[str, Night]
    """By the build as it was asked for."""
    theirs: Mapping[str, list[Result]]
    """In a gate, the other build's runs, by `SweepCell.setting`."""

    def _past(self, cell: SweepCell, result: Result) -> Past:
        if self.selection.against:
            alike = (
                one for one in _tested(self.theirs[cell.setting]) if one.hardware.key == result.hardware.key
            )
            runs = [observe(self.runner.store, one) for one in alike]
            return Past([runs] if runs else [], sorted(runs, key=lambda run: run.result.verdict != "pass"))
        own_patches = len(without_patch_options(cell.plan, self.selection).scenario.patches)
        build = result.build.model_copy(update={"patches": result.build.patches[:own_patches]})
        night, has_peers = self.nights[cell.build], len(set(self.selection.builds)) > 1
        return self.history.past(
            cell.plan.scenario, result, night, line_of(night, build), has_peers=has_peers
        )

    def _assess(self, cell: SweepCell, results: list[Result]) -> Assessment | None:
        # A run that could not be tested to its end may have missed an expectation before that.
        if not (results := _tested(results) or [one for one in results[-1:] if not one.is_infra_failure]):
            return None
        runs, past = [observe(self.runner.store, one) for one in results], self._past(cell, results[0])
        return Assessment(
            runs, past, cell.plan.scenario.gates, self.known, is_gate=bool(self.selection.against)
        )

    def wants_retry(self, key: str, results: list[Result]) -> bool:
        return bool((assessment := self._assess(self.cells[key], results)) and assessment.wants_retry)

    def _stops(self, row: Tested, results: list[Result], is_late: bool, side: str = "") -> Iterator[Remark]:
        """What the runs of one build could not test."""
        if not _tested(results) and (is_late or not results):
            yield row.remark(f"{side}{'stopped' if results else 'not run'}: {_TIME_WAS_UP}")
            return
        found = {
            gap.signature: (one, gap) for one in _tested(results) or results[-1:] for gap in gaps_of(one)
        }
        for result, gap in found.values():
            self.known.excuses(remark := remark_on(result, gap), gap)
            entry = None if result.is_infra_failure else remark.entry
            yield remark.model_copy(update={"title": side + remark.title, "entry": entry})

    def _gaps(self, cell: SweepCell, row: Tested, results: list[Result], is_late: bool) -> Iterator[Remark]:
        yield from self._stops(row, results, is_late)
        plan, ours = cell.plan, _tested(results)
        if self.selection.against:
            theirs = _tested(self.theirs[cell.setting])
            if ours and not theirs:
                yield from self._stops(row, self.theirs[cell.setting], False, "on the other build, ")
            elif theirs and not ours:
                yield row.remark("only the other build could be tested")
            elif ours and not self._past(cell, ours[0]).nights:
                yield row.remark(f"the builds ran on {theirs[0].hardware.key} and {row.hardware}")
            return
        for folder in self.history.damaged_baselines(plan.scenario):
            yield row.remark(f"its baseline cannot be read; restore {folder}, or delete it to start anew")
        if plan.why_this_profile:
            larger = LARGEST_FIRST[: LARGEST_FIRST.index(plan.profile)]
            if lost := [
                one for one in self.history.tested(plan.scenario) if one.gpus and one.profile in larger
            ]:
                why = f"profile {lost[-1].profile} ran on {lost[-1].hardware} before, and cannot tonight"
                fix = f"if that is meant, give --profile {plan.profile}"
                self.known.excuses(remark := row.remark(f"{why}; {plan.why_this_profile}; {fix}"))
                yield remark

    def _was_never_possible(self, cell: SweepCell) -> bool:
        plan, cluster = cell.plan, self.runner.cluster
        if self.selection.options.get("profile") or not cluster.is_embedded:
            return False
        return bool(cluster.lacks(plan.needs)) and not self.history.tested(plan.scenario)

    def _label(self, cell: SweepCell, row: Tested, findings: Findings) -> None:
        """Says which gaps are news, and whether the night is on other hardware than those before."""
        before, earlier = self.history.last_gaps(row), self.history.tested(cell.plan.scenario)
        for gap in findings.untestable:
            gap.is_new = not gap.is_excused if before is None else all(gap.key != old.key for old in before)
        settings = {(one.profile, one.hardware) for one in earlier}
        if (
            earlier
            and row.verdict not in (None, "untestable")
            and (row.profile, row.hardware) not in settings
        ):
            why = f"the last night ran profile {earlier[-1].profile} on {earlier[-1].hardware}"
            findings.notices.append(row.remark(f"{why}, so a new history starts here", kind=NOT_COMPARED))

    def fill(
        self,
        sweep: Sweep,
        results: Mapping[str, list[Result]],
        unfinished: Collection[str],
        culprits: Culprits | None,
    ) -> None:
        """`unfinished` holds the cells that wanted another run when the time was up."""
        has_tested = any(map(_tested, results.values()))
        for key, cell in self.cells.items():
            sweep.cells.append(row := self._row(cell, cell.build, sweep, results[key]))
            if against := self.selection.against:
                row.against = self._row(cell, against, sweep, self.theirs[cell.setting])
            assessment = self._assess(cell, results[key])
            findings = assessment.findings if assessment else Findings()
            findings.untestable += self._gaps(cell, row, results[key], key in unfinished)
            if assessment and sweep.purpose == "night" and (baseline := assessment.new_baseline):
                sweep.accepted.append(baseline.id)
            for gap in findings.untestable if has_tested and self._was_never_possible(cell) else ():
                gap.is_excused = True
            if not against:
                self._label(cell, row, findings)
            for name in Findings.model_fields:
                getattr(sweep, name).extend(getattr(findings, name))
            if culprits:
                for change in findings.changes:
                    culprits.add_to(change, cell)
        sweep.changes.sort(key=lambda change: (get_args(Kind).index(change.change), change.signature or ""))
        sweep.unseen = self.known.unseen(sweep)
        sweep.hardware = hardware_in(run for runs in results.values() for run in runs)
        sweep.settle()

    def _row(self, cell: SweepCell, asked: str, sweep: Sweep, runs: Sequence[Result]) -> Tested:
        scenario = cell.plan.scenario
        setting = {"scenario": scenario.name, "profile": cell.plan.profile, "backend": scenario.backend}
        return tested(
            runs, **setting, build=sweep.builds[redact(asked)], asked=redact(asked), dry=bool(scenario.dry)
        )
