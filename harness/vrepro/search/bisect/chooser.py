"""Chooses the position to run next, and says when the search is over. Pure: no git and no Ray."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

import numpy as np

from vrepro.search.bisect.belief import Belief, Floats

Outcome = Literal["found", "range", "not_reproduced", "bad_at_good", "inconclusive"]

_LITTLE_DOUBT, _NEARLY = 0.1, 0.9  # as shares of the most doubt, and of the best run's information
_SKIPS_PER_VERDICT = 3


class BisectVerdict(StrEnum):
    BAD = "bad"
    GOOD = "good"
    SKIP = "skip"
    """Says nothing: the build is untestable, or failed in another way."""


@dataclass(frozen=True)
class Conclusion:
    outcome: Outcome
    confidence: float
    suspects: range = range(0)
    """Change k lies between the positions k - 1 and k."""


class Chooser:
    def __init__(
        self,
        weights: Sequence[float],
        confidence: float = 0.99,
        min_rate: float = 0.25,
        *,
        steady_odds: float = 1,
    ) -> None:
        """The search gives up on a failure that the bad end shows more rarely than `min_rate`."""
        self.belief = Belief(weights, steady_odds=steady_odds)
        self.last = len(weights)
        self._confidence = confidence
        self._min_rate = min_rate
        self._patience = 1 if min_rate == 1 else math.ceil(math.log(1 - confidence) / math.log(1 - min_rate))
        self._bad, self._good, self._skips = np.zeros((3, self.last + 1), dtype=int)

    def observe(self, position: int, sign: BisectVerdict) -> None:
        {BisectVerdict.BAD: self._bad, BisectVerdict.GOOD: self._good, BisectVerdict.SKIP: self._skips}[sign][
            position
        ] += 1
        if sign != BisectVerdict.SKIP:
            self.belief.observe(position, sign == BisectVerdict.BAD)

    @property
    def _blocked(self) -> np.ndarray:
        return self._skips > _SKIPS_PER_VERDICT * (self._bad + self._good)

    def _runs_at(self, position: int) -> int:
        return int(self._bad[position] + self._good[position] + self._skips[position])

    def _chance_testable(self) -> Floats | float:
        """Untestable builds come in stretches, so a build near one is less likely to be testable."""
        if not self._skips.any():
            return 1.0
        blocked = self._blocked
        known = np.flatnonzero(self._bad + self._good + self._skips)
        chance = np.interp(np.arange(self.last + 1), known, np.where(blocked[known], 0.1, 1.0))
        return np.where(blocked, 0.0, chance)

    def _likeliest(self) -> tuple[range, float]:
        """The likeliest stretch of hypotheses that no testable build can tell apart, and its chance."""
        starts = np.flatnonzero(np.concatenate([[True], ~self._blocked]))
        chances = np.add.reduceat(self.belief.chances, starts)
        best = int(chances.argmax())
        end = starts[best + 1] if best + 1 < len(starts) else self.last + 2
        return range(starts[best], end), float(chances[best])

    def _unseen_side(self, suspects: range) -> int | None:
        """A neighbour of the suspects that has not run yet. No culprit is named until both have."""
        before, after = suspects.start - 1, suspects.stop - 1
        if after <= self.last and not self._bad[after]:
            return after
        return before if before >= 0 and not self._good[before] else None

    def choose(self, running: Sequence[int] = (), costs: Floats | float = 1.0) -> int | None:
        """The position with the most information for its cost. None when it is best to wait."""
        for end in (self.last, 0):
            if not self._runs_at(end) and end not in running:
                return end
        if not self._bad[self.last] and self._runs_at(self.last):
            return self.last if self._good[self.last] + running.count(self.last) < self._patience else None
        suspects, chance = self._likeliest()
        if chance >= self._confidence and (side := self._unseen_side(suspects)) not in (None, *running):
            return side
        worth = self.belief.gains(running) * self._chance_testable() / costs
        best = int(worth.argmax())
        return best if worth[best] > 0 else None

    def likely_after(self, position: int) -> list[int]:
        """The positions, not yet run, that come next if a run at `position` is bad, or good."""
        following = []
        for sign in (BisectVerdict.BAD, BisectVerdict.GOOD):
            (then := copy.deepcopy(self)).observe(position, sign)
            if not then.conclusion() and (after := then.choose()) is not None and not then._runs_at(after):
                following.append(after)
        return list(dict.fromkeys(following))

    def matters(self, position: int) -> bool:
        """Whether a run should go on: its build is still in doubt, or it is among the most informative."""
        if position in (0, self.last) and not self._runs_at(position):
            return True
        if not self._bad[self.last] or self._likeliest()[1] >= self._confidence:
            return True
        is_bad = np.cumsum(self.belief.chances)[:-1]
        doubt = np.minimum(is_bad, 1 - is_bad) * ~self._blocked
        gains = self.belief.gains() * ~self._blocked
        return bool(doubt[position] > _LITTLE_DOUBT * doubt.max() or gains[position] > _NEARLY * gains.max())

    def conclusion(self) -> Conclusion | None:
        if not self._bad[self.last]:
            passes = int(self._good[self.last])
            if passes >= self._patience and self._runs_at(0):
                return Conclusion("not_reproduced", 1 - (1 - self._min_rate) ** passes)
            return Conclusion("inconclusive", 0.0) if self._blocked[self.last] else None
        if not self._runs_at(0):
            return None
        none = float(self.belief.chances[[0, -1]].sum())
        if none >= self._confidence:
            return Conclusion("bad_at_good" if self._bad[0] else "not_reproduced", none)
        suspects, chance = self._likeliest()
        if chance < self._confidence or self._unseen_side(suspects) is not None:
            return None
        if suspects.start == 0 or suspects.stop > self.last + 1:  # an end that cannot be tested hides it
            return self.so_far()
        return Conclusion("found" if len(suspects) == 1 else "range", chance, suspects)

    def likely(self, chance: float = 0.6) -> range:
        """The stretch of changes that holds the culprit with that chance, if there is one."""
        below = np.cumsum(self.belief.chances[1:-1])
        tails = below[-1] * np.array([1 - chance, 1 + chance]) / 2
        first, last = np.minimum(np.searchsorted(below, tails), self.last - 1)
        return range(first + 1, last + 2)

    def so_far(self) -> Conclusion:
        suspects = self.likely(self._confidence)
        return Conclusion("inconclusive", float(self.belief.chances[suspects].sum()), suspects)

    def runs_left(self) -> int:
        """A rough guess: the bits still unknown, at the pace of the best next run."""
        chances = self.belief.chances
        unknown = -float(chances @ np.log2(chances + 1e-300))
        rate, _ = self.belief.rates
        to_be_sure = math.log(1 - self._confidence) / math.log(1 - min(rate, 0.8))
        return math.ceil(unknown / (0.75 * rate) + to_be_sure * min(1.0, 4 * (1 - chances.max())))
