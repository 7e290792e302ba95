"""The strategy of a sweep: longest first, with a retry of each change that may be chance."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.runs.identity import is_resolved
from vrepro.search.driver import Strategy
from vrepro.search.room import SweepRoom


class Schedule(Strategy):
    def __init__(
        self,
        plans: Mapping[str, Plan],
        usual_seconds: Mapping[str, float],
        wants_retry: Callable[[str, list[Result]], bool],
        retries: int,
        seconds_left: Callable[[], float],
        on_failure: Callable[[], object],
        room: SweepRoom,
    ) -> None:
        self._room = room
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
        # Only a new run can tell whether such a name still means the code that was replayed.
        is_unverified = result.started < self._began and not is_resolved(self._plans[key])
        if is_unverified and self.open.intersection(self._on_same_build(key)) <= {key}:
            self.open.add(key)
        elif not (may_retry and (result.is_infra_failure or self._wants_retry(key, results))):
            self.open.discard(key)

    def _on_same_build(self, key: str) -> list[str]:
        scenarios = {other: plan.scenario for other, plan in self._plans.items()}
        names = {other: (one.build, one.patches, one.aiter, one.needs) for other, one in scenarios.items()}
        return [other for other, name in names.items() if name == names[key]]

    def _forget_other_code(self, key: str, build_id: str) -> None:
        """A name such as `current` or an image's tag may mean other code after a resume than before it."""
        for other in self._on_same_build(key):
            if {one.build.id for one in self.results[other] if one.started < self._began} - {build_id, None}:
                self.results[other].clear()
                self.open.add(other)

    def choose(self, running: Sequence[str]) -> str | None:
        """Every first try comes before any retry. What has never run may be long, so it goes early."""
        left = self._seconds_left()
        keys = [key for key in self._plans if key in self.open and key not in running]
        beside = [self._plans[key] for key in running]
        fitting = [
            key for key in keys if self._usual[key] <= left and self._room.admits(self._plans[key], beside)
        ]
        return min(
            fitting, key=lambda key: (len(self.results[key]), -(self._usual[key] or left)), default=None
        )

    def is_settled(self) -> bool:
        return not self.open
