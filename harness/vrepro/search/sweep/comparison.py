"""What a sweep's runs are held against: earlier nights, or in a gate the runs of another build."""

from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Protocol

from vrepro.records import Result
from vrepro.redaction import redact
from vrepro.search.sweep.cells import SweepCell, SweepSelection, without_patch_options
from vrepro.search.sweep.durations import usual_runs
from vrepro.search.sweep.gaps import lost_gpus, new_fixtures, not_compared
from vrepro.search.sweep.lineage import Lineage
from vrepro.search.sweep.past import Past, PastOf, SweepHistory, observe
from vrepro.search.sweep.summary import Remark
from vrepro.store.index import Index


@dataclass(frozen=True)
class Reference:
    past_of: PastOf
    notices: list[Remark] = field(default_factory=list)


class Comparison(Protocol):
    def reference(self, cell: SweepCell, result: Result) -> Reference | None:
        """None if nothing can be said about the run."""

    def shortfall(self, cell: SweepCell, results: list[Result]) -> str | None:
        """Why the sweep cannot be green with these runs, whatever they show."""

    def passes(self, cell: SweepCell) -> list[Result]:
        """Runs that show how long the scenario takes."""


class WithNights:
    def __init__(self, index: Index, selection: SweepSelection) -> None:
        self.history, self._index, self._selection = SweepHistory(index), index, selection

    def reference(self, cell: SweepCell, result: Result) -> Reference:
        selection = self._selection
        own_patches = len(without_patch_options(cell.plan, selection).scenario.patches)
        build = result.build.model_copy(update={"patches": result.build.patches[:own_patches]})
        aiter, beside = selection.options.get("aiter"), list(map(redact, selection.builds))
        lineage = Lineage(redact(cell.build), build, aiter and redact(aiter), beside)
        past_of = cache(partial(self.history.past_of, cell.plan, result, lineage))
        nights = lineage.nights(self.history.runs_of(cell.plan))
        last = self.history.observed(nights[-1][-1]) if nights else None
        notice = (not_compared(result, last, past_of) if last else None) or new_fixtures(result, past_of)
        return Reference(past_of, [notice] if notice else [])

    def shortfall(self, cell: SweepCell, results: list[Result]) -> str | None:
        return lost_gpus(cell.plan, results, self.history.runs_of(cell.plan))

    def passes(self, cell: SweepCell) -> list[Result]:
        return usual_runs(self._index, cell.plan)


class WithBuild:
    def __init__(self, store: Path, results: dict[str, list[Result]]) -> None:
        """`results` holds the other build's runs, by `SweepCell.setting`."""
        self._store, self.results = store, results

    def _tested(self, cell: SweepCell) -> list[Result]:
        return [result for result in self.results[cell.setting] if result.verdict != "untestable"]

    def reference(self, cell: SweepCell, result: Result) -> Reference | None:
        alike = [one for one in self._tested(cell) if one.hardware.key == result.hardware.key]
        if not (runs := [observe(self._store, one) for one in alike]):
            return None
        best = min(runs, key=lambda run: run.result.verdict != "pass")
        past = Past(best, [runs], [], None if best.result.failure else best)
        return Reference(lambda _: past)

    def shortfall(self, cell: SweepCell, results: list[Result]) -> str | None:
        ours, theirs = [one for one in results if one.verdict != "untestable"], self._tested(cell)
        if ours and not theirs:
            last = self.results[cell.setting][-1:]
            why = last[0].failure.title if last and last[0].failure else "the time was up"
            return f"the other build could not be tested: {why}"
        if theirs and not ours:
            return "only the other build could be tested"
        if ours and not self.reference(cell, ours[0]):
            return f"the builds ran on {theirs[0].hardware.key} and {ours[0].hardware.key}"
        return None

    def passes(self, cell: SweepCell) -> list[Result]:
        return [result for result in self.results[cell.setting] if result.verdict == "pass"]
