"""The strategy of a sweep: longest first, with a retry of each change that may be chance."""

from collections.abc import Callable, Mapping, Sequence

from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.search.driver import Strategy


class Schedule(Strategy):
    def __init__(
        self,
        plans: Mapping[str, Plan],
        usual_seconds: Mapping[str, float],
        wants_retry: Callable[[str, list[Result]], bool],
        retries: int,
        seconds_left: Callable[[], float],
    ) -> None:
        self.results: dict[str, list[Result]] = {key: [] for key in plans}
        self._plans, self._usual, self._wants_retry = plans, usual_seconds, wants_retry
        self._retries, self._seconds_left = retries, seconds_left
        self._open = set(plans)

    def plan(self, key: str) -> Plan:
        return self._plans[key]

    def take(self, key: str, result: Result) -> None:
        results = self.results[key]
        results.append(result)
        may_retry = len(results) <= self._retries
        if not (may_retry and (result.is_infra_failure or self._wants_retry(key, results))):
            self._open.discard(key)

    def choose(self, running: Sequence[str]) -> str | None:
        """Every first try comes before any retry. What has never run may be long, so it goes early."""
        left = self._seconds_left()
        keys = [key for key in self._plans if key in self._open and key not in running]
        fitting = [key for key in keys if self._usual.get(key, 0) <= left]
        return min(
            fitting, key=lambda key: (len(self.results[key]), -self._usual.get(key, left)), default=None
        )

    def is_settled(self) -> bool:
        return not self._open
