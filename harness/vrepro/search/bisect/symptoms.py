"""What a search aims at, learned from the two ends, and what each result says about it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from vrepro.judge.failures import failures_of, shows
from vrepro.judge.gates import aiter_kernels
from vrepro.judge.verdict import format_number
from vrepro.records import Failure, Result
from vrepro.search.bisect.chooser import BisectVerdict

LEAST_MEASURES, MOST_MEASURES = 2, 8
"""How often a metric is measured at each end."""
_LEAST_GAP = 0.001  # of the good end's value


@dataclass(frozen=True)
class SameFailure:
    failure: Failure
    any_will_do: bool = False

    def classify(self, result: Result) -> BisectVerdict:
        if self.any_will_do:
            is_bad = None if result.verdict == "untestable" else result.verdict == "fail"
        else:
            # vLLM's lines are reworded along a range, and a script's are not.
            is_bad = shows(result, self.failure, on_any_line=bool(self.failure.files or self.failure.test))
        return BisectVerdict.SKIP if is_bad is None else BisectVerdict.BAD if is_bad else BisectVerdict.GOOD

    def __str__(self) -> str:
        return "any failure" if self.any_will_do else f"{self.failure.title} [{self.failure.signature}]"


def commonest_failure(results: Sequence[Result], signature: str | None = None) -> Failure | None:
    """The earliest wins a tie. One stray crash at the bad end is outvoted by the next runs there."""
    if signature:
        return next((one for run in results for one in failures_of(run) if one.signature == signature), None)
    failures = [result.failure for result in results if result.failure and result.verdict == "fail"]
    counts = Counter(failure.signature for failure in failures)
    return max(failures, key=lambda failure: counts[failure.signature], default=None)


def measures(result: Result) -> dict[str, float]:
    """Every metric by name. A step's goes by `STEP.NAME`, and by `NAME` if it is the last to have one."""
    named: dict[str, object] = {}
    for step in result.steps:
        if step.verdict == "pass":
            figures = {"seconds": step.seconds}
            if step.seconds and (tokens := step.metrics.get("output_tokens")):
                figures["throughput"] = tokens / step.seconds
            figures |= step.metrics
            named |= figures | {f"{step.name}.{name}": value for name, value in figures.items()}
    named |= result.metrics.model_dump(exclude_none=True)
    for server, metrics in result.metrics_by_server.items():
        named |= {f"{server}.{name}": value for name, value in metrics.model_dump(exclude_none=True).items()}
    named |= {f"fusions.{name}": count for name, count in result.metrics.fusions.items()}
    for phase, work in result.metrics.work.items():
        named |= {f"work.{phase}.{quantity}": amount for quantity, amount in work}
    if not result.failure:
        named |= {f"aiter.{job}": aiter_kernels(result, job) for job in result.kernels}
    return {name: value for name, value in named.items() if isinstance(value, int | float)}


@dataclass(frozen=True)
class Threshold:
    metric: str
    good: float
    bad: float
    noise: float
    """The standard deviation of one run."""

    @property
    def value(self) -> float:
        return (self.good + self.bad) / 2

    def classify(self, result: Result) -> BisectVerdict:
        measured = measures(result).get(self.metric)
        if measured is None:
            return BisectVerdict.SKIP
        return (
            BisectVerdict.BAD if (measured - self.value) * (self.bad - self.good) > 0 else BisectVerdict.GOOD
        )

    def __str__(self) -> str:
        side = "below" if self.bad < self.good else "above"
        value, good, bad, noise = map(format_number, (self.value, self.good, self.bad, self.noise))
        return f"{self.metric} {side} {value} (good end {good}, bad end {bad}, noise {noise})"


def threshold(
    metric: str, good: Sequence[float], bad: Sequence[float], floor: float = 0.0
) -> Threshold | None:
    """Midway between the ends, if they differ by more than their noise (Student's t at 1%) and `floor`."""
    from scipy.special import stdtrit

    if min(len(good), len(bad)) < LEAST_MEASURES:
        return None
    freedom = len(good) + len(bad) - 2
    noise = math.sqrt(sum((value - fmean(end)) ** 2 for end in (good, bad) for value in end) / freedom)
    by_chance = stdtrit(freedom, 0.995) * noise * math.sqrt(1 / len(good) + 1 / len(bad))
    if abs(fmean(bad) - fmean(good)) <= max(by_chance, floor, _LEAST_GAP * abs(fmean(good))):
        return None
    return Threshold(metric, fmean(good), fmean(bad), noise)
