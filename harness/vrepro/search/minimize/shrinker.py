"""Chooses what to take away next. Pure: a scenario is a point, one number for each axis.

One failure proves that a point is enough. A pass proves little if the failure is flaky, so a knob counts as
needed only after so many passes without it that luck is ruled out, at the failure rate seen so far.
benchmarks/minimize_calibration.py measures the outcome.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

Point = tuple[int, ...]

_RATES = {1.0: 0.5, 0.75: 0.1, 0.5: 0.2, 0.3: 0.15, 0.15: 0.05}  # with their prior chances
_BY_LUCK = 0.001
_RUNS_TO_KNOW_THE_RATE = 6
_CLOSE_ENOUGH = 0.05


class Seen(Enum):
    FAILURE = "the same failure"
    PASS = "a pass"
    OTHER = "another failure, or an untestable run"
    REFUSAL = "vLLM refused the configuration, as it always will"


@dataclass(frozen=True)
class Axis:
    """A knob, which is there (1) or not (0); or a number, which is simpler the smaller it is."""

    name: str
    start: int = 1
    least: int = 0
    is_number: bool = False
    halves: bool = False
    """It takes only halves of its start, as a parallel size does."""
    within: int | None = None
    """The earlier axis of the knob that it belongs to."""
    at_most: int | None = None
    """An earlier axis that it cannot exceed."""


def _is_within(point: Point, other: Point) -> bool:
    return all(ours <= theirs for ours, theirs in zip(point, other, strict=True))


class Shrinker:
    def __init__(self, axes: Sequence[Axis]) -> None:
        """The start is taken to show the failure."""
        self.axes = axes
        self.start = self.best = self._with(tuple(axis.start for axis in axes), {})
        self._seen: list[tuple[Point, Seen]] = []

    def observe(self, point: Point, seen: Seen) -> None:
        self._seen.append((point, seen))
        if seen == Seen.FAILURE:
            self.best = min(self.best, point, key=self._size)

    def _size(self, point: Point) -> tuple[int, float]:
        pairs = list(zip(self.axes, point, strict=True))
        return sum(value for axis, value in pairs if not axis.is_number), sum(
            math.log1p(value) for value in point
        )

    def _with(self, point: Point, changes: dict[int, int]) -> Point:
        values: list[int] = []
        for at, axis in enumerate(self.axes):
            value = changes.get(at, point[at])
            if axis.at_most is not None:
                value = min(value, values[axis.at_most])
            values.append(axis.least if axis.within is not None and not values[axis.within] else value)
        return tuple(values)

    @property
    def rate(self) -> tuple[int, int]:
        """Failures, and runs, among those that had all that the best point has."""
        failures = sum(seen == Seen.FAILURE for _, seen in self._seen)
        return failures, failures + sum(
            seen == Seen.PASS and _is_within(self.best, at) for at, seen in self._seen
        )

    def _passes_needed(self) -> int:
        failures, runs = self.rate
        weights = {
            rate: prior * rate**failures * (1 - rate) ** (runs - failures) for rate, prior in _RATES.items()
        }
        passes = 1
        while sum(weight * (1 - rate) ** passes for rate, weight in weights.items()) > _BY_LUCK * sum(
            weights.values()
        ):
            passes += 1
        return passes

    def _clean(self, running: Sequence[Point]) -> list[tuple[Point, float]]:
        """Points without the failure, each with its weight. Runs under way are expected to be such."""
        seen = [*self._seen, *((point, Seen.PASS) for point in running)]
        return [
            (point, math.inf if outcome == Seen.REFUSAL else 1)
            for point, outcome in seen
            if outcome != Seen.FAILURE and not _is_within(self.best, point)
        ]

    def _groups(self) -> Iterator[list[int]]:
        """All knobs, their halves, and so on down; always the same halves, so that none is tried twice."""
        groups = [[at for at, axis in enumerate(self.axes) if not axis.is_number]]
        for group in groups:
            if any(self.best[at] for at in group):
                yield group
                groups += [group[: len(group) // 2], group[len(group) // 2 :]] if len(group) > 1 else []

    def clean_below(self, at: int, running: Sequence[Point] = ()) -> int | None:
        """The largest value of a number, under the best point's, that has been seen without the failure."""
        values = [
            point[at]
            for point, _ in self._clean(running)
            if _is_within(self._with(self.best, {at: point[at]}), point)
        ]
        return max((value for value in values if value < self.best[at]), default=None)

    def _next_value(self, at: int, running: Sequence[Point]) -> int | None:
        axis, high, low = self.axes[at], self.best[at], self.clean_below(at, running)
        if high <= axis.least:
            return None
        if low is None:
            return axis.least
        if axis.halves:
            return high // 2 if high % 2 == 0 and high // 2 > low else None
        if high - low <= max(1, _CLOSE_ENOUGH * low):
            return None
        return min(max(round(math.sqrt(max(low, 1) * high)), low + 1), high - 1)

    def neighbours(self, running: Sequence[Point] = ()) -> Iterator[tuple[int, Point]]:
        """The best point without each of its knobs, and with each number just under its threshold."""
        for at, axis in enumerate(self.axes):
            value = self.clean_below(at, running) if axis.is_number else 0 if self.best[at] else None
            if value is not None:
                yield at, self._with(self.best, {at: value})

    def _wanted(self, running: Sequence[Point]) -> Iterator[Point]:
        clean = self._clean(running)

        def passes(point: Point) -> float:
            """A larger scenario that passed counts for a smaller one too. The last round checks that."""
            return sum(weight for other, weight in clean if _is_within(point, other))

        dropped = (self._with(self.best, dict.fromkeys(group, 0)) for group in self._groups())
        yield from (point for point in dropped if not passes(point))
        for at, axis in enumerate(self.axes):
            if axis.is_number and (value := self._next_value(at, running)) is not None:
                yield self._with(self.best, {at: value})
        neighbours = [point for _, point in self.neighbours(running)]
        if neighbours and self.rate[1] + running.count(self.best) < _RUNS_TO_KNOW_THE_RATE:
            yield self.best
        yield from (point for point in neighbours if all(point != other for other, _ in clean))
        needed = self._passes_needed()
        yield from sorted((point for point in neighbours if passes(point) < needed), key=passes)

    def choose(self, running: Sequence[Point] = ()) -> Point | None:
        return next(self._wanted(running), None)

    def matters(self, point: Point) -> bool:
        return _is_within(point, self.best)

    def runs_at_least(self, point: Point) -> int:
        """How many runs with all that `point` has were without the failure."""
        return sum(_is_within(point, other) for other, _ in self._clean(()))
