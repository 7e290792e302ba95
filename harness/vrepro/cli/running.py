"""What the commands that run things share."""

import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from vrepro.cluster.cluster import Cluster
from vrepro.errors import ExitCode, InputError
from vrepro.records import FaultLocation, Result
from vrepro.report.live import LiveProgress
from vrepro.runs import Plan, Runner
from vrepro.runs.fault_rerun import locate_fault
from vrepro.syntax.values import Duration

EXIT_CODES = {"pass": ExitCode.PASSED, "fail": ExitCode.FAILED, "untestable": ExitCode.UNTESTABLE}


def seconds_of(text: str | None) -> float | None:
    try:
        return None if text is None else TypeAdapter(Duration).validate_python(text)
    except ValidationError:
        raise InputError(f"--max-time: '{text}' is no duration; write it as 90s, 30m or 8h") from None


def deciding_run(runs: Sequence[Result]) -> Result:
    """One failure fails them all."""
    return min(runs, key=lambda result: ("fail", "untestable", "pass").index(result.verdict))


def announce(plan: Plan, note: str = "") -> None:
    why = f" ({plan.why_this_profile})" if plan.why_this_profile else ""
    print(
        f"{note}{plan.scenario.name}: profile {plan.profile}{why}, {plan.scenario.backend} backend",
        file=sys.stderr,
    )


def run_with_progress(runner: Runner, plan: Plan) -> Result:
    with LiveProgress() as progress:
        return runner.run(plan, progress)


def locate_with_progress(cluster: Cluster, folder: Path, result: Result, plan: Plan) -> FaultLocation:
    print(f"{result.scenario}: rerunning the memory fault once, with serialized launches", file=sys.stderr)
    with LiveProgress() as progress:
        return locate_fault(cluster, folder, result, plan, progress)
