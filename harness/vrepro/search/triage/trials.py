"""A triage's runs, one at a time. The journal answers for each that was made before."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vrepro.cluster.cluster import Cluster
from vrepro.records import Result
from vrepro.runs import Plan, plan_run
from vrepro.search.bisect.build_range import short
from vrepro.search.driver import Driver, Strategy
from vrepro.search.triage.methods import Method
from vrepro.search.triage.result import Stage, TriageRun
from vrepro.search.triage.symptom import Symptom


class OutOfTimeError(Exception):
    pass


@dataclass(frozen=True)
class Attempt:
    method: Method
    build: str
    plan: Plan
    result: Result
    is_our_setup: bool = False
    """It failed for a set-up that the reporter cannot have had."""

    @property
    def has_tested(self) -> bool:
        return self.result.verdict != "untestable" and not self.is_our_setup


class _OneRun(Strategy):
    def __init__(self, key: str, plan: Plan) -> None:
        self._key, self._plan = key, plan
        self.result: Result | None = None

    def plan(self, key: str) -> Plan:
        return self._plan

    def take(self, key: str, result: Result) -> None:
        self.result = result

    def choose(self, running: Sequence[str]) -> str | None:
        return None if running else self._key

    def is_settled(self) -> bool:
        return self.result is not None


def build_name(spec: str) -> str:
    """Without the repository, whose path means nothing to a report's readers."""
    return spec if spec.startswith("image:") else short(spec.rpartition("@")[2].rpartition("/")[2])


class Trials:
    def __init__(self, driver: Driver, cluster: Cluster, symptom: Symptom, records: list[TriageRun]) -> None:
        self.driver, self.cluster, self._symptom, self._records = driver, cluster, symptom, records
        self._made: dict[tuple[str, int], Attempt] = {}

    def run(self, stage: Stage, method: Method, build: str, number: int = 0) -> Attempt:
        """Each `number` is one more run of the same."""
        key = f"{build_name(build)}, {method.label}"
        if (key, number) not in self._made:
            plan = plan_run(
                method.file, self.cluster, **method.options | {"profile": method.profile, "build": build}
            )
            one = _OneRun(key, plan)
            self.driver.drive(f"{key}, run {number + 1}", one)
            if not one.result:
                raise OutOfTimeError
            self._made[key, number] = Attempt(method, build, plan, one.result)
            self.record(stage, self._made[key, number])
        return self._made[key, number]

    def disown(self, attempt: Attempt) -> Attempt:
        for record in self._records:
            record.is_our_setup |= record.id == attempt.result.id
        return replace(attempt, is_our_setup=True)

    def record(self, stage: Stage, attempt: Attempt) -> None:
        result = attempt.result
        self._records.append(
            TriageRun(
                id=result.id,
                stage=stage,
                build=build_name(attempt.build),
                method=attempt.method.label,
                verdict=result.verdict,
                shows_it=self._symptom.shows_in(result),
                title=result.failure.title if result.failure else None,
                seconds=result.seconds,
            )
        )
