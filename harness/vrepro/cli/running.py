"""What the commands that run things share."""

import sys

from vrepro.errors import ExitCode
from vrepro.records import Result
from vrepro.report.live import LiveProgress
from vrepro.runs import Plan, Runner

EXIT_CODES = {"pass": ExitCode.PASSED, "fail": ExitCode.FAILED, "untestable": ExitCode.UNTESTABLE}


def announce(plan: Plan, note: str = "") -> None:
    why = f" ({plan.why_this_profile})" if plan.why_this_profile else ""
    print(
        f"{note}{plan.scenario.name}: profile {plan.profile}{why}, {plan.scenario.backend} backend",
        file=sys.stderr,
    )


def run_with_progress(runner: Runner, plan: Plan) -> Result:
    with LiveProgress() as progress:
        return runner.run(plan, progress)
