"""The strategy of a sweep: longest first, with a retry of each change that may be chance."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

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
        on_failure: Callable[[], object],
    ) -> None:
        self.results: dict[str, list[Result]] = {key: [] for key in plans}
        self._plans, self._usual, self._wants_retry = plans, usual_seconds, wants_retry
        self._retries, self._seconds_left, self._on_failure = retries, seconds_left, on_failure
        self.open = set(plans)
        """The cells that want a run."""
        self._began = datetime.now(UTC)

    def plan(self, key: str) -> Plan:
        return self._plans[key]

    def take(self, key: str, result: Result) -> None:
        if result.started >= self._began and result.build.id:
            self._forget_other_code(key, result.build.id)
        results = self.results[key]
        results.append(result)
        if result.verdict == "fail" and len(results) == 1:
            self._on_failure()
        may_retry = len(results) <= self._retries
        if not (may_retry and (result.is_infra_failure or self._wants_retry(key, results))):
            self.open.discard(key)

    def _forget_other_code(self, key: str, build_id: str) -> None:
        """A name such as `current` or an image's tag may mean other code after a resume than before it."""

        def named(key: str) -> tuple[object, ...]:
            scenario = self._plans[key].scenario
            return scenario.build, scenario.patches, scenario.aiter, scenario.needs

        for other, results in self.results.items():
            replayed = {one.build.id for one in results if one.started < self._began}
            if named(other) == named(key) and replayed - {build_id, None}:
                results.clear()
                self.open.add(other)

    def choose(self, running: Sequence[str]) -> str | None:
        """Every first try comes before any retry. What has never run may be long, so it goes early."""
        left = self._seconds_left()
        keys = [key for key in self._plans if key in self.open and key not in running]
        fitting = [key for key in keys if self._usual[key] <= left]
        return min(
            fitting, key=lambda key: (len(self.results[key]), -(self._usual[key] or left)), default=None
        )

    def is_settled(self) -> bool:
        return not self.open
