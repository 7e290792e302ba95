"""Checks evidence against a scenario's expectations."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from vrepro.diagnose import make_cause
from vrepro.errors import UntestableError
from vrepro.records import Check, Evidence, Failure, Metrics, Verdict
from vrepro.scenario import Scenario
from vrepro.syntax.values import Bound

_ACCURACY_FIELDS = ("accuracy", "accuracy_stderr", "accuracy_label")
# Right answers prove no transfer, since a decode server can compute the prompt itself.
TRANSFER_HAPPENED = Bound(min=0.9)


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    failure: Failure | None
    metrics: Metrics
    checks: list[Check]


def format_number(value: float) -> str:
    return f"{value:,.0f}" if float(value).is_integer() else f"{value:,.4f}".rstrip("0").rstrip(".")


def _check_bound(name: str, bound: Bound, actual: float | None, step: str | None = None) -> Check:
    limits = [(">=", bound.min), ("<=", bound.max)]
    expected = " and ".join(f"{sign} {format_number(limit)}" for sign, limit in limits if limit is not None)
    passed = None
    if actual is not None:
        passed = (bound.min is None or actual >= bound.min) and (bound.max is None or actual <= bound.max)
    return Check(name=name, step=step, expected=expected, actual=actual, passed=passed)


def _checks(scenario: Scenario, evidence: Evidence, metrics: Metrics) -> Iterator[Check]:
    for name, bound in scenario.expect:
        if isinstance(bound, Bound):
            yield _check_bound(name, bound, getattr(metrics, name))
    if scenario.transfer and not scenario.dry and not scenario.expect.transferred_share:
        yield _check_bound("transferred_share", TRANSFER_HAPPENED, metrics.transferred_share)
    for name, bound in scenario.expect.fusions.items():
        yield _check_bound(f"fusions.{name}", bound, metrics.fusions.get(name))
    for record, step in zip(evidence.steps, scenario.named_steps.values(), strict=True):
        figures = record.metrics | {"seconds": record.seconds} if record.verdict == "pass" else {}
        for name, bound in step.expect:
            if bound:
                yield _check_bound(name, bound, figures.get(name), record.name)
    for op, pattern in scenario.expect.ops.items():
        ran = evidence.ops.get(op, [])
        # vLLM's own ops do not report themselves, so silence proves something only of ours.
        is_known = bool(ran) or (scenario.backend == "bundled" and not evidence.failure)
        passed = bool(ran) and all(fnmatchcase(name, pattern) for name in ran) if is_known else None
        actual = ", ".join(ran) or ("nothing" if is_known else None)
        yield Check(name=f"ops.{op}", expected=pattern, actual=actual, passed=passed)


def _with_step_metrics(evidence: Evidence) -> Metrics:
    scored = [step.metrics for step in evidence.steps if "accuracy" in step.metrics]
    lowest = min(scored, key=lambda metrics: metrics["accuracy"], default={})
    figures = {name: lowest.get(name) for name in _ACCURACY_FIELDS}
    for step in evidence.steps:
        figures["throughput"] = step.metrics.get("throughput", figures.get("throughput"))
    return evidence.metrics.model_copy(update=figures)


def missed(check: Check) -> Failure:
    actual = check.actual if isinstance(check.actual, str) else format_number(check.actual or 0)
    title = f"{check.name} is {actual}, expected {check.expected}" + (
        f" in {check.step}" if check.step else ""
    )
    # The signature leaves the values out: one regression gives many of them.
    cause = make_cause("expectation", title, identity=f"{check.name} is not as expected")
    return Failure.of(cause, check.step).narrowed_to(check.step)


def unmeasured(check: Check) -> Failure:
    fix = "docs/scenarios.md says what each expectation needs"
    error = UntestableError(f"{check.name} is expected but was not measured; {fix}")
    return Failure.untestable(error, check.step)


def _failure_of(checks: list[Check]) -> Failure | None:
    if first := next((check for check in checks if check.passed is False), None):
        return missed(first)
    return next((unmeasured(check) for check in checks if check.passed is None), None)


def judge(scenario: Scenario, evidence: Evidence) -> Judgement:
    metrics = _with_step_metrics(evidence)
    checks = list(_checks(scenario, evidence, metrics))
    failure = evidence.failure or _failure_of(checks)
    verdict: Verdict = "pass" if not failure else "untestable" if failure.kind == "environment" else "fail"
    return Judgement(verdict, failure, metrics, checks)
