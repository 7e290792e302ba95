"""How long a scenario usually takes, and when a run that the sweep's end stopped was a hang."""

import contextlib
from pathlib import Path
from statistics import median

from vrepro.diagnose import make_cause
from vrepro.errors import InputError
from vrepro.records import Failure, Phase, Result
from vrepro.runs import Plan
from vrepro.store.folders import read_result, write_result
from vrepro.store.index import Entry, Index

_HANG_FACTOR, _HANG_MARGIN_SECONDS = 5, 10


def _last_passes(index: Index, plan: Plan) -> list[Entry]:
    wanted = (plan.profile, plan.scenario.backend, "pass")
    entries = index.entries(plan.scenario.name, 200)
    return [one for one in entries if (one.profile, one.backend, one.verdict) == wanted][-5:]


def usual_seconds(index: Index, plan: Plan) -> float:
    """Zero for a scenario that has never passed."""
    return median([entry.seconds for entry in _last_passes(index, plan)] or [0])


def _working_seconds(result: Result) -> float:
    """A build that is not in the cache may take any time, so it is left out."""
    preparing = (phase.seconds for phase in result.phases if phase.name in (Phase.CHECKS, Phase.BUILD))
    return result.seconds - sum(preparing)


def usual_runs(index: Index, plan: Plan) -> list[Result]:
    results = []
    for entry in _last_passes(index, plan):
        with contextlib.suppress(InputError):
            results.append(read_result(index.store / entry.id))
    return results


def mark_if_hung(store: Path, result: Result, passes: list[Result]) -> bool:
    """Stores a run that was stopped far past the time of `passes` as a failure."""
    if not (passes and (stop := result.failure) and stop.phase in (Phase.BOOT, Phase.STEP)):
        return False
    usual, taken = median(map(_working_seconds, passes)), _working_seconds(result)
    if taken <= max(_HANG_FACTOR * usual, usual + _HANG_MARGIN_SECONDS):
        return False
    excerpt = (
        f"It was stopped after {taken:.0f} s, when the sweep's time was up. It usually takes {usual:.0f} s."
    )
    cause = make_cause("stall", f"{stop.step} hangs, far past its usual time", excerpt=excerpt)
    result.verdict, result.failure = "fail", Failure.of(cause, stop.at)
    for step in result.steps:
        step.verdict = "fail" if stop.is_in_step(step.name) else step.verdict
    write_result(store / result.id, result)
    return True
