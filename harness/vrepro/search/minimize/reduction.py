"""The strategy of `minimize`, and its answer."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from vrepro.digests import canonical_json
from vrepro.records import Failure, Record, Result, hardware_in
from vrepro.runs import Plan, Runner
from vrepro.runs.identity import run_identity
from vrepro.scenario.secrets import split_secrets
from vrepro.search.driver import Budget, Driver, Strategy, Watcher
from vrepro.search.journal import Journal
from vrepro.search.minimize.shrinker import Point, Seen, Shrinker
from vrepro.search.minimize.space import Space

MINIMIZE_FORMAT = 1
MINIMIZE_FILE = "minimize.json"
WHOLE = "{}"
_UNTESTABLE_TRIES = 2


class Boundary(Record):
    name: str
    fails_at: int
    clean_at: int


class Minimized(Record):
    format: int = MINIMIZE_FORMAT
    outcome: Literal["minimal", "unfinished", "not_reproduced", "untestable"]
    backend: str | None = None
    """The one that the outcome holds for."""
    under_bundled: str | None = None
    """Why the search went on from the bundled backend to `upstream`, if it did."""
    title: str | None = None
    signature: str | None = None
    scenario: dict[str, Any] | None = None
    """The smallest that showed the failure."""
    needed: dict[str, int] = {}
    """Each knob that is left, with how many runs were clean without it."""
    dropped: list[str] = []
    thresholds: list[Boundary] = []
    failed: int = 0
    enough: int = 0
    """How many runs had all that is needed; `failed` of them showed the failure."""
    runs: list[str] = []
    hardware: list[str] = []
    journal: str = ""


class Reduction(Strategy):
    """A key is JSON: the axes that differ from the start, with their values."""

    def __init__(self, base: Plan, tries: int, upstream: Plan | None = None) -> None:
        """`upstream` is the plan to go on with if `base` does not fail."""
        self.failure: Failure | None = None
        self._base, self._tries, self._upstream = base, tries, upstream
        self._early: list[Result] = []
        """Runs of the whole scenario, until one fails."""
        self._found: tuple[Space, Shrinker] | None = None

    def _point(self, key: str, shrinker: Shrinker) -> Point:
        changes = json.loads(key)
        return tuple(
            changes.get(name, value) for name, value in zip(_names(shrinker), shrinker.start, strict=True)
        )

    def plan(self, key: str) -> Plan:
        if not self._found or key == WHOLE:
            return self._base
        space, shrinker = self._found
        return replace(self._base, scenario=space.scenario_at(self._point(key, shrinker)))

    def _seen(self, result: Result) -> Seen:
        if not result.failure:
            return Seen.PASS
        if self.failure and result.failure.signature == self.failure.signature:
            return Seen.FAILURE
        return Seen.REFUSAL if result.failure.kind == "invalid_config" else Seen.OTHER

    def take(self, key: str, result: Result) -> None:
        if self._found:
            self._found[1].observe(self._point(key, self._found[1]), self._seen(result))
            return
        self._early.append(result)
        if result.verdict == "fail":
            self.failure, space = result.failure, Space(self._base.scenario, result)
            self._found = space, Shrinker(space.axes)
            for early in self._early:
                self.take(WHOLE, early)

    def choose(self, running: Sequence[str]) -> str | None:
        if not self._found:
            is_wanted = len(running) < min(len(self._early) + 1, self._tries - len(self._early))
            return WHOLE if is_wanted else None
        shrinker = self._found[1]
        if (point := shrinker.choose([self._point(key, shrinker) for key in running])) is None:
            return None
        triples = zip(_names(shrinker), point, shrinker.start, strict=True)
        return canonical_json({name: value for name, value, start in triples if value != start})

    def matters(self, key: str) -> bool:
        return not self._found or self._found[1].matters(self._point(key, self._found[1]))

    @property
    def _is_untestable(self) -> bool:
        return sum(result.verdict == "untestable" for result in self._early) >= _UNTESTABLE_TRIES

    def is_settled(self) -> bool:
        if self._found:
            return self._found[1].choose() is None
        return self._is_untestable or len(self._early) >= self._tries

    def switch_to_upstream(self) -> str | None:
        """Starts again with the upstream plan if the base has been given up on, and then says why."""
        if not self._upstream or self._found or not self.is_settled():
            return None
        if self._is_untestable:
            why = f"The scenario could not be tested: {self.answer().title}"
        else:
            passes = sum(result.verdict == "pass" for result in self._early)
            why = f"The scenario passed {passes} of {len(self._early)} runs."
        self._base, self._upstream, self._early = self._upstream, None, []
        return why

    def describe(self, key: str) -> str:
        """A run's scenario in a few words."""
        if not self._found or key == WHOLE:
            return "as given"
        pairs = list(zip(self._found[1].axes, self._point(key, self._found[1]), strict=True))
        knobs = [value for axis, value in pairs if not axis.is_number]
        numbers = [
            f"{axis.name.rpartition('.')[2]} {value}"
            for axis, value in pairs
            if axis.is_number and axis.least < value < axis.start
        ]
        return ", ".join([f"{sum(knobs)} of {len(knobs)} settings", *numbers])

    def answer(self) -> Minimized:
        if not (self._found and self.failure):
            if self._is_untestable:
                return Minimized(
                    outcome="untestable", title=[one.failure for one in self._early if one.failure][-1].title
                )
            return Minimized(
                outcome="not_reproduced" if self.is_settled() else "unfinished", enough=len(self._early)
            )
        space, shrinker = self._found
        axes, best, neighbours = shrinker.axes, shrinker.best, dict(shrinker.neighbours())
        return Minimized(
            outcome="minimal" if self.is_settled() else "unfinished",
            title=self.failure.title,
            signature=self.failure.signature,
            scenario=split_secrets(space.scenario_at(best))[0].to_document(),
            needed={
                axes[at].name: shrinker.runs_at_least(point)
                for at, point in neighbours.items()
                if not axes[at].is_number
            },
            dropped=[
                axis.name for axis, value in zip(axes, best, strict=True) if not (value or axis.is_number)
            ],
            thresholds=[
                Boundary(name=axes[at].name, fails_at=best[at], clean_at=point[at])
                for at, point in neighbours.items()
                if axes[at].is_number
            ],
            failed=shrinker.rate[0],
            enough=shrinker.rate[1],
        )


def _names(shrinker: Shrinker) -> list[str]:
    """A flag can be both a knob and a number."""
    return [f"{axis.name}=" if axis.is_number else axis.name for axis in shrinker.axes]


def run_minimize(
    reduction: Reduction,
    runner: Runner,
    *,
    width: int = 1,
    budget: Budget | None = None,
    watcher: Watcher | None = None,
) -> Minimized:
    """A search that was killed or ran out of budget goes on; a finished one is run anew."""
    base = reduction.plan(WHOLE)
    name = f"minimize-{base.scenario.name}-{run_identity(base)}"
    asked = {"command": "minimize", "scenario": base.scenario.name}
    with Journal(runner.store, name, asked, fresh=True) as journal:
        driver = Driver(runner.run, runner.store, journal, None, width=width, budget=budget, watcher=watcher)
        driver.drive("minimize", reduction)
        if under_bundled := reduction.switch_to_upstream():
            driver.switch_to_upstream(under_bundled)
            driver.drive("minimize", reduction)
        answer, results = reduction.answer(), [trial.result for trial in driver.trials]
        answer.backend, answer.under_bundled = reduction.plan(WHOLE).scenario.backend, under_bundled
        answer.runs, answer.journal = [result.id for result in results], str(journal.path)
        answer.hardware = hardware_in(results)
        driver.finish(MINIMIZE_FILE, answer, answer.outcome)
    return answer
