"""What earlier nights saw of a scenario. Runs made by hand or by a bisect are not nights."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vrepro.errors import InputError
from vrepro.judge.gates import StoredRun
from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.scenario.identity import SERVER, conduct_of, content_of
from vrepro.search.sweep.lineage import Lineage, by_night
from vrepro.search.sweep.summary import reported_runs
from vrepro.store.folders import read_records, read_result, read_scenario
from vrepro.store.index import Entry, Index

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
    has_own_baseline: bool = True
    """A new line of builds borrows another's."""
    has_other_fixtures: bool = False
    """The baseline is set aside, since our own weights or forced variables have changed."""


PastOf = Callable[[str], Past]
"""The past in which one part of the scenario was as it is tonight; see `conduct_of`."""


class SweepHistory:
    def __init__(self, index: Index) -> None:
        self._store = index.store
        self._nights: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        self._accepted: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        self._conducts: dict[str | None, dict[str, str]] = {}
        self.observed = cache(self._observed)
        reported = reported_runs(index.store)
        for entry in index.entries():
            if entry.id in reported and entry.line and entry.verdict != "untestable":
                self._nights[entry.scenario, entry.backend].append(entry)
            if entry.accepted:
                self._accepted[entry.scenario, entry.backend].append(entry)

    def runs_of(self, plan: Plan) -> list[Entry]:
        """Of every night, whatever its profile, hardware and build."""
        return self._nights[plan.scenario.name, plan.scenario.backend]

    def _observed(self, entry: Entry | None) -> StoredRun | None:
        try:
            return observe(self._store, read_result(self._store / entry.id)) if entry else None
        except InputError:  # pruned meanwhile
            return None

    def _conduct(self, entry: Entry) -> dict[str, str]:
        if entry.content not in self._conducts:
            self._conducts[entry.content] = {}
            with contextlib.suppress(InputError):
                scenario = read_scenario(self._store / entry.id)
                # Otherwise its miniature or config has changed since, and a run keeps no copy of those.
                if content_of(scenario) == entry.content:
                    self._conducts[entry.content] = conduct_of(scenario)
        return self._conducts[entry.content]

    def _alike(self, plan: Plan, hardware: str, part: str) -> tuple[list[Entry], list[Entry]]:
        """The nights' runs and the accepted runs in which this part ran as it does in `plan`."""
        content, conduct = content_of(plan.scenario), conduct_of(plan.scenario).get(part, "")

        def is_alike(entry: Entry) -> bool:
            return (entry.profile, entry.hardware) == (plan.profile, hardware) and (
                entry.content == content or self._conduct(entry).get(part) == conduct
            )

        accepted = self._accepted[plan.scenario.name, plan.scenario.backend]
        return list(filter(is_alike, self.runs_of(plan))), list(filter(is_alike, accepted))

    def past_of(self, plan: Plan, tonight: Result, lineage: Lineage, part: str) -> Past:
        def is_comparable(run: StoredRun) -> bool:
            # Older results have no digest. Their miniatures had today's sizes, and so today's KV cache.
            return run.result.fixtures == tonight.fixtures or (part == SERVER and not run.result.fixtures)

        runs, accepted = self._alike(plan, tonight.hardware.key, part)
        nights = lineage.nights(runs)
        own = lineage.baseline(accepted, nights)
        baseline = own or _of_the_main_line(accepted, runs)
        recent = [
            (night[0], list(filter(None, map(self.observed, night))))
            for night in nights[-_NIGHTS_REMEMBERED:]
        ]
        passes = [night[-1] for night in nights if all(entry.verdict == "pass" for entry in night)]
        since = (night for first, night in recent if not own or _follows(first, own))
        observed = self.observed(baseline)
        is_set_aside = bool(observed and not is_comparable(observed))
        return Past(
            baseline=None if is_set_aside else observed,
            nights=[night for _, night in recent if night],
            since_baseline=[alike for night in since if (alike := list(filter(is_comparable, night)))],
            last_pass=self.observed(passes[-1] if passes else baseline),
            has_own_baseline=bool(own) and not is_set_aside,
            has_other_fixtures=is_set_aside,
        )

    def baseline_answers(self, plan: Plan) -> dict[str, dict[str, dict[str, bool]]]:
        """By hardware and step: which node the run gets is not known yet.

        They only let an eval stop early, so the answers on which all lines of builds agree will do.
        """
        answers: dict[str, dict[str, dict[str, bool]]] = defaultdict(dict)
        everywhere = {entry.hardware for entry in self._accepted[plan.scenario.name, plan.scenario.backend]}
        for step in (name for name, step in plan.scenario.named_steps.items() if step.eval):
            for hardware in everywhere:
                accepted = sorted(self._alike(plan, hardware, step)[1], key=lambda one: one.accepted or "")
                runs = map(self.observed, {entry.line: entry for entry in accepted}.values())
                if found := [run.answers(step) for run in runs if run]:
                    agreed = (pair for pair in found[-1].items() if all(pair in one.items() for one in found))
                    answers[hardware][step] = dict(agreed)
        return dict(answers)


def _of_the_main_line(accepted: Sequence[Entry], runs: Sequence[Entry]) -> Entry | None:
    """The baseline of the line with the most nights, and of the oldest among equals."""
    lines = dict.fromkeys(entry.line for entry in accepted)
    main = max(lines, key=lambda line: len(by_night([one for one in runs if one.line == line])), default=None)
    return max(
        (one for one in accepted if one.line == main), key=lambda one: one.accepted or "", default=None
    )


def _follows(entry: Entry, baseline: Entry) -> bool:
    """Whether `entry` is later, or ran another build in the baseline's own sweep."""
    is_beside = entry.sweep == baseline.sweep and entry.asked_build != baseline.asked_build
    return is_beside or entry.started > baseline.started
