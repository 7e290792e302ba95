"""A run can fail in several ways at once. These say which failures it has, and which it is free of."""

from vrepro.judge.verdict import missed, unmeasured
from vrepro.records import Check, Failure, Phase, Result

_SETTLED_AT_BOOT = ("kv_cache_gib", "kv_cache_tokens", "weights_gib", "boot_seconds")


def _problems(result: Result) -> list[Failure]:
    if not (first := result.failure):
        return []
    if result.is_infra_failure:
        return [first]
    is_unmeasured = any(unmeasured(check).signature == first.signature for check in result.checks)
    if is_unmeasured or check_of(first, result):
        open_checks = (check for check in result.checks if not check.passed)
        return [unmeasured(check) if check.passed is None else missed(check) for check in open_checks]
    # After a crash the run's metrics are incomplete, so their checks are skipped.
    settled = (check for check in result.checks if check.step or check.name in _SETTLED_AT_BOOT)
    return [first, *result.other_failures, *(missed(check) for check in settled if check.passed is False)]


def failures_of(result: Result) -> list[Failure]:
    """All that the build did wrong in a run. `result.failure` is only the first."""
    return [one for one in _problems(result) if one.kind != "environment"]


def gaps_of(result: Result) -> list[Failure]:
    """All that a run could not test. A failure of the build hides these from its verdict."""
    return [one for one in _problems(result) if one.kind == "environment"]


def check_of(failure: Failure, result: Result) -> Check | None:
    """The run's check, missed or not, that `failure` is about."""
    checks = result.checks if failure.kind == "expectation" else ()
    return next((one for one in checks if one.step == failure.step and failure.is_same(missed(one))), None)


def shows(result: Result, failure: Failure, *, on_any_line: bool = False) -> bool | None:
    """Whether the run has this failure. None if it did not get far enough to say."""
    if not result.failure:
        return False
    if any(failure.is_same(one, on_any_line=on_any_line) for one in failures_of(result)):
        return True
    if result.verdict == "untestable":
        return None
    if check := check_of(failure, result):
        is_whole = check.step or check.name in _SETTLED_AT_BOOT or check_of(result.failure, result)
        return False if is_whole and check.passed else None
    return False if _got_past(failure, result) else None


def _got_past(failure: Failure, result: Result) -> bool:
    if failure.phase is Phase.BOOT:
        return result.metrics.boot_seconds is not None
    step = next((step for step in result.steps if failure.is_in_step(step.name)), None)
    if step and failure.test and step.metrics.get("not_run") == 0:
        return not any(
            one.test and f"{failure.test}::".startswith(f"{one.test}::") for one in _problems(result)
        )
    return bool(step and step.verdict == "pass")


def has_same(result: Result, failure: Failure) -> bool | None:
    """As `shows`, but the same crash does not count if it now comes where this run got through."""
    return False if failure.kind != "expectation" and _got_past(failure, result) else shows(result, failure)
