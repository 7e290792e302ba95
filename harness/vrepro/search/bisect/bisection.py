"""The strategy of a bisect: turns results into verdicts for the chooser, and its choices into plans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from vrepro.errors import InputError
from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.search.bisect import priors
from vrepro.search.bisect.belief import Floats
from vrepro.search.bisect.build_range import BuildRange
from vrepro.search.bisect.chooser import BisectVerdict, Chooser, Conclusion
from vrepro.search.bisect.dry_lead import DryLead
from vrepro.search.bisect.executed import Executed, Reach
from vrepro.search.bisect.symptoms import (
    LEAST_MEASURES,
    MOST_MEASURES,
    SameFailure,
    Threshold,
    commonest_failure,
    measures,
    threshold,
)

Symptom = SameFailure | Threshold

_TRIES_AT_AN_END = 2
_ODDS_OF_THE_DRY_CULPRIT = 1000  # The real GPUs must still show the failure at it, and not before it.
_ENOUGH_TO_CALL_SWAPPED = 3
_SAME_ON_ANY_DAY = ("kv_cache_tokens", "kv_cache_gib", "accuracy", "graphs_captured", "memory_faults")


@dataclass(frozen=True)
class BisectTarget:
    metric: str | None = None
    any_failure: bool = False
    confidence: float = 0.99
    min_rate: float = 0.25
    signature: str | None = None
    """The failure to follow, if it is not the first of the bad end's."""

    def __post_init__(self) -> None:
        if not 0.5 <= self.confidence <= 0.999999:
            raise InputError(
                f"--confidence runs from 0.5 to 0.999999, not {self.confidence:g}; write 99% as 0.99"
            )
        if not 0.001 <= self.min_rate <= 1:
            raise InputError(f"--min-rate runs from 0.001 to 1, not {self.min_rate:g}; write 1 in 10 as 0.1")
        if self.metric and self.any_failure:
            raise InputError("--metric follows a metric and --any-failure a failure; give one of them")

    @property
    def is_timing(self) -> bool:
        return bool(
            self.metric and not (self.metric.endswith(_SAME_ON_ANY_DAY) or self.metric.startswith("work."))
        )


class Bisection:
    """Keys are the builds of the range."""

    def __init__(
        self,
        build_range: BuildRange,
        plan: Callable[[str], Plan],
        target: BisectTarget,
        native_cost: Floats | float = 0.0,
        symptom: Symptom | None = None,
        store: Path | None = None,
        dry_lead: DryLead | None = None,
    ) -> None:
        """Without a `symptom`, it is learned from the ends.

        With the `store` of its results, commits of vLLM are weighed by the code that a bad run executed.
        """
        self._store = store if build_range.clone and not target.is_timing else None
        self._dry_lead = dry_lead
        self.reach: list[Reach] | None = None
        self.build_range, self.target, self.symptom = build_range, target, symptom
        self._plan, self._native_cost, self._given = plan, native_cost, symptom
        self._positions = {build: position for position, build in enumerate(build_range.builds)}
        self._last = len(build_range.changes)
        self._results: list[tuple[int, Result]] = []
        self.chooser = self._new_chooser()

    @property
    def dry_lead(self) -> DryLead | None:
        """None unless a dry run showed the very failure that this search follows."""
        lead = self._dry_lead
        return lead if lead and BisectVerdict.BAD in map(self.classify, lead.failures) else None

    def _new_chooser(self) -> Chooser:
        files = set(self.symptom.failure.files) if isinstance(self.symptom, SameFailure) else set()
        weights = [priors.weight(change, files) for change in self.build_range.changes]
        if self.reach:
            weights = [weight * reach for weight, reach in zip(weights, self.reach, strict=True)]
        if lead := self.dry_lead:
            favoured = _ODDS_OF_THE_DRY_CULPRIT * sum(weights)
            names = [change.name for change in self.build_range.changes]
            weights = [
                favoured if name == lead.culprit else own for name, own in zip(names, weights, strict=True)
            ]
        failed = [result for result in self.at(self._last) if self.classify(result) == BisectVerdict.BAD]
        odds = max(map(priors.steady_odds, failed), default=1)
        chooser = Chooser(weights, self.target.confidence, self.target.min_rate, steady_odds=odds)
        for position, result in self._results:
            chooser.observe(position, self.classify(result))
        return chooser

    def at(self, position: int) -> list[Result]:
        return [result for where, result in self._results if where == position]

    def values(self, position: int) -> list[float]:
        found = (measures(result).get(self.target.metric or "") for result in self.at(position))
        return [value for value in found if value is not None]

    def classify(self, result: Result) -> BisectVerdict:
        if self.symptom:
            return self.symptom.classify(result)
        return (
            BisectVerdict.GOOD if result.verdict == "pass" and not self.target.metric else BisectVerdict.SKIP
        )

    def _learn_symptom(self) -> Symptom | None:
        if self._given or isinstance(self.symptom, Threshold):
            return self.symptom
        if self.target.metric:
            errors = [result.metrics.accuracy_stderr or 0.0 for result in self.at(0) + self.at(self._last)]
            # Greedy answers repeat exactly, yet any harmless change of numerics flips a few of them.
            floor = 2 * fmean(errors) if errors and self.target.metric.endswith("accuracy") else 0.0
            return threshold(self.target.metric, self.values(0), self.values(self._last), floor)
        failure = commonest_failure(self.at(self._last), self.target.signature)
        return SameFailure(failure, self.target.any_failure) if failure else None

    def _learn_reach(self) -> list[Reach] | None:
        if not (self._store and (clone := self.build_range.clone)):
            return None
        for position, result in self._results:
            if self.classify(result) == BisectVerdict.BAD and (ran := Executed.read(self._store / result.id)):
                unseen = partial(priors.runs_unseen, result=result)
                return ran.reach(clone, self.build_range.builds[position], self.build_range.changes, unseen)
        return None

    def plan(self, key: str) -> Plan:
        return self._plan(key).with_hints(records_executed=bool(self._store) and not self.reach)

    def take(self, key: str, result: Result) -> None:
        if (position := self._positions.get(key)) is None:
            return  # journalled when the index listed other releases
        self._results.append((position, result))
        before = (self.symptom, self.reach)
        self.symptom = self._learn_symptom()
        self.reach = (self.symptom == before[0] and self.reach) or self._learn_reach()
        if (self.symptom, self.reach) == before:
            self.chooser.observe(position, self.classify(result))
        else:
            self.chooser = self._new_chooser()

    @property
    def _is_measuring_ends(self) -> bool:
        return bool(self.target.metric) and not self.symptom

    def _end_to_measure(self, running: Sequence[int]) -> int | None:
        measured = {end: len(self.values(end)) for end in (self._last, 0)}
        wanted = min(max(LEAST_MEASURES, min(measured.values()) + 1), MOST_MEASURES)
        end = min(measured, key=lambda end: measured[end] + running.count(end))
        return end if measured[end] + running.count(end) < wanted else None

    @property
    def _good_end_failures(self) -> int:
        """How often the good end has failed, if it has never passed and the bad end has never failed."""
        verdicts = [result.verdict for result in self.at(0)]
        return len(verdicts) if not self.symptom and set(verdicts) == {"fail"} else 0

    def choose(self, running: Sequence[str]) -> str | None:
        busy = [self._positions[key] for key in running]
        if self._is_measuring_ends:
            position = self._end_to_measure(busy)
        elif 0 < self._good_end_failures < _ENOUGH_TO_CALL_SWAPPED - busy.count(0):
            position = 0
        else:
            built = {0, self._last, *busy, *(position for position, _ in self._results)}
            position = self.chooser.choose(
                busy, priors.costs(self.build_range.changes, built, self._native_cost)
            )
        return None if position is None else self.build_range.builds[position]

    def likely_after(self, key: str) -> list[str]:
        after = self.chooser.likely_after(self._positions[key])
        return [self._plan(self.build_range.builds[position]).scenario.build or "" for position in after]

    def matters(self, key: str) -> bool:
        return self._is_measuring_ends or self.chooser.matters(self._positions[key])

    def unmeasured_end(self) -> int | None:
        ends = (self._last, 0) if self._is_measuring_ends else ()
        return next(
            (end for end in ends if len(self.at(end)) - len(self.values(end)) >= _TRIES_AT_AN_END), None
        )

    def conclusion(self) -> Conclusion | None:
        if self._is_measuring_ends:
            if self.unmeasured_end() is not None:
                return Conclusion("inconclusive", 0.0)
            is_spent = min(len(self.values(0)), len(self.values(self._last))) >= MOST_MEASURES
            is_exact = all(len(self.values(end)) > len(set(self.values(end))) == 1 for end in (0, self._last))
            return Conclusion("not_reproduced", 0.0) if is_spent or is_exact else None
        passes = sum(result.verdict == "pass" for result in self.at(self._last))
        if min(self._good_end_failures, passes) >= _ENOUGH_TO_CALL_SWAPPED:
            return Conclusion("bad_at_good", 1.0)  # seen, not inferred
        return self.chooser.conclusion()

    def is_settled(self) -> bool:
        return self.conclusion() is not None
