"""A confirming run: the culprit's parent, or the newest end with the culprit taken out."""

import math
from collections.abc import Sequence

from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.search.bisect.bisection import Symptom
from vrepro.search.bisect.chooser import BisectVerdict
from vrepro.search.driver import Strategy

_BY_LUCK = 0.1
_MOST_RUNS = 10


class Repeated(Strategy):
    """Repeats one plan until the symptom shows, or until its absence is unlikely to be luck."""

    def __init__(self, key: str, plan: Plan, symptom: Symptom, failure_rate: float) -> None:
        self._key, self._plan, self._symptom = key, plan, symptom
        needed = math.log(_BY_LUCK) / math.log(max(1 - failure_rate, 1e-9))
        self._needed = min(math.ceil(needed), _MOST_RUNS)
        self._signs: list[BisectVerdict] = []

    def plan(self, key: str) -> Plan:
        return self._plan

    def take(self, key: str, result: Result) -> None:
        if key == self._key:
            self._signs.append(self._symptom.classify(result))

    def choose(self, running: Sequence[str]) -> str | None:
        return self._key if len(self._signs) + len(running) < self._needed else None

    @property
    def sign(self) -> BisectVerdict | None:
        if BisectVerdict.BAD in self._signs:
            return BisectVerdict.BAD
        if BisectVerdict.SKIP in self._signs:
            return BisectVerdict.SKIP
        return BisectVerdict.GOOD if len(self._signs) >= self._needed else None

    def is_settled(self) -> bool:
        return self.sign is not None
