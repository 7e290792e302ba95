"""What earlier sweeps saw of a series. Runs made by hand or by a bisect are not nights, and do not count."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from vrepro.errors import InputError
from vrepro.judge.gates import StoredRun
from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.scenario.identity import content_of
from vrepro.search.sweep.summary import finished_sweeps
from vrepro.store.folders import read_records, read_result
from vrepro.store.index import Entry, Index, Series, series_of

_NIGHTS_REMEMBERED = 30


def observe(store: Path, result: Result) -> StoredRun:
    return StoredRun(result, lambda name: read_records(store / result.id / name))


@dataclass(frozen=True)
class Past:
    baseline: StoredRun | None
    nights: list[list[StoredRun]]
    """Oldest first, each with the runs that could be tested."""
    since_baseline: list[list[StoredRun]]
    last_pass: StoredRun | None


class SweepHistory:
    def __init__(self, index: Index) -> None:
        self._store, self._baselines = index.store, index.baselines()
        self._entries: dict[Series, list[Entry]] = defaultdict(list)
        finished = finished_sweeps(index.store)  # An abandoned sweep never reported its failures.
        for entry in index.entries():
            if entry.sweep in finished and entry.verdict != "untestable":
                self._entries[entry.series].append(entry)

    def _observed(self, entry: Entry | None) -> StoredRun | None:
        try:
            return observe(self._store, read_result(self._store / entry.id)) if entry else None
        except InputError:  # pruned meanwhile
            return None

    def _nights(self, result: Result) -> list[list[Entry]]:
        """Each night's runs of the same requested build, or of its last build if it did not run that one."""
        by_sweep: dict[str | None, dict[str | None, list[Entry]]] = {}
        for entry in self._entries[series_of(result)]:
            by_sweep.setdefault(entry.sweep, {}).setdefault(entry.asked_build, []).append(entry)
        asked = result.night.build if result.night else None
        return [by_build.get(asked) or list(by_build.values())[-1] for by_build in by_sweep.values()]

    def past_of(self, result: Result) -> Past:
        baseline, nights = self._baselines.get(series_of(result)), self._nights(result)
        recent = [
            (night[0], list(filter(None, map(self._observed, night))))
            for night in nights[-_NIGHTS_REMEMBERED:]
        ]
        passes = [night[-1] for night in nights if all(entry.verdict == "pass" for entry in night)]
        return Past(
            baseline=self._observed(baseline),
            nights=[runs for _, runs in recent if runs],
            since_baseline=[
                runs
                for first, runs in recent
                if runs and (not baseline or first.started > baseline.started or _is_beside(first, baseline))
            ],
            last_pass=self._observed(passes[-1] if passes else baseline),
        )

    def baseline_answers(self, plan: Plan) -> dict[str, dict[str, dict[str, bool]]]:
        """By hardware and step: which node the run gets is not known yet."""
        scenario = plan.scenario
        steps = [name for name, step in scenario.named_steps.items() if step.eval]
        ours = Series(
            scenario.name, plan.profile, scenario.backend, "", content_of(scenario) if steps else ""
        )
        return {
            series.hardware: {step: run.answers(step) for step in steps}
            for series, entry in self._baselines.items()
            if series._replace(hardware="") == ours and (run := self._observed(entry))
        }


def _is_beside(entry: Entry, baseline: Entry) -> bool:
    """Whether `entry` ran another build in the baseline's own sweep."""
    return entry.sweep == baseline.sweep and entry.asked_build != baseline.asked_build
