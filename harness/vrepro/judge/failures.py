"""A run can fail in several ways at once. These say which failures it has, and which it is free of."""

from vrepro.judge.verdict import missed, stepless_signature
from vrepro.records import Check, Failure, Phase, Result

_SETTLED_AT_BOOT = ("kv_cache_gib", "kv_cache_tokens", "weights_gib", "boot_seconds")


def failures_of(result: Result) -> list[Failure]:
    """All that is wrong with a failed run. `result.failure` is only the first."""
    if result.verdict != "fail" or not (first := result.failure):
        return []
    checks = [check for check in result.checks if check.passed is False]
    if check_of(first, result):
        return list(map(missed, checks))
    # After a crash, the figures of the whole run are those of a part.
    return [first, *(missed(check) for check in checks if check.step or check.name in _SETTLED_AT_BOOT)]


def check_of(failure: Failure, result: Result) -> Check | None:
    """The run's check, missed or not, that `failure` is about."""
    return next(
        (
            check
            for check in (result.checks if failure.kind == "expectation" else ())
            if check.step == failure.step
            and failure.signature in (missed(check).signature, stepless_signature(check))
        ),
        None,
    )


def shows(result: Result, failure: Failure) -> bool | None:
    """Whether the run has this failure. None if it did not get far enough to say."""
    if not result.failure:
        return False
    if result.verdict == "untestable":
        return None
    if check := check_of(failure, result):
        is_whole = check.step or check.name in _SETTLED_AT_BOOT or check_of(result.failure, result)
        return not check.passed if is_whole and check.passed is not None else None
    if result.failure.signature == failure.signature:
        return True
    if failure.phase is Phase.BOOT and result.metrics.boot_seconds is not None:
        return False
    return False if _has_passed_step_of(failure, result) else None


def _has_passed_step_of(failure: Failure, result: Result) -> bool:
    return any(step.verdict == "pass" and failure.is_in_step(step.name) for step in result.steps)


def has_same(result: Result, failure: Failure) -> bool | None:
    """As `shows`, but the same crash does not count if it now comes where this run got through."""
    has_booted = failure.phase is Phase.BOOT and result.metrics.boot_seconds is not None
    got_through = has_booted or _has_passed_step_of(failure, result)
    return False if got_through and failure.kind != "expectation" else shows(result, failure)
