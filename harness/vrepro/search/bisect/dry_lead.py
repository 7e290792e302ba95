"""What dry runs can tell a bisect on real GPUs, at no cost in GPU time."""

from collections.abc import Sequence
from dataclasses import dataclass

from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.search.driver import Strategy


@dataclass(frozen=True)
class DryLead:
    failures: Sequence[Result]
    """Of the bad end. The lead counts only once the real GPUs have shown the same."""
    was_searched: bool = False
    culprit: str | None = None


class RunOnce(Strategy):
    def __init__(self, key: str, plan: Plan) -> None:
        self._key, self._plan = key, plan
        self.results: list[Result] = []

    def plan(self, key: str) -> Plan:
        return self._plan

    def take(self, key: str, result: Result) -> None:
        self.results += [result] if key == self._key else []

    def choose(self, running: Sequence[str]) -> str | None:
        return None if running or self.results else self._key

    def is_settled(self) -> bool:
        return bool(self.results)
