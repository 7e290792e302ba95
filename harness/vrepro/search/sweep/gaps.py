"""What a night could not compare or run, although earlier nights did. Silence there would read as a pass."""

from collections.abc import Sequence

from vrepro.judge.gates import StoredRun
from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.runs.plan import LARGEST_FIRST
from vrepro.scenario.identity import SERVER, WHOLE
from vrepro.search.sweep.past import PastOf
from vrepro.search.sweep.summary import NOT_COMPARED, Remark, remark_on
from vrepro.store.index import Entry


def not_compared(tonight: Result, last: StoredRun, past_of: PastOf) -> Remark | None:
    """`last` is from the last night of the same line of builds, however it ran."""
    then = last.result
    parts = {WHOLE: "failures, speed and kernels"} | {step.name: step.name for step in tonight.steps}
    parts |= {SERVER: "KV cache"} if tonight.command else {}
    compared = [part for part in parts if past_of(part).nights]
    if WHOLE in compared:
        return None
    if (then.profile, then.hardware.key) != (tonight.profile, tonight.hardware.key):
        why = f"the last night ran profile {then.profile} on {then.hardware.key}"
    else:
        why = "the scenario or its model changed"
    still = f"; still compared: {', '.join(parts[part] for part in compared)}" if compared else ""
    return remark_on(tonight, f"{why}, so a new history starts here{still}", kind=NOT_COMPARED)


def new_fixtures(tonight: Result, past_of: PastOf) -> Remark | None:
    # A run that failed early has no digest, and no metric to compare either.
    if not past_of(WHOLE).has_other_fixtures or (tonight.failure and not tonight.fixtures):
        return None
    why = "the miniature's weights, or the variables that the described GPU sets, changed"
    still = "failures, KV cache" if tonight.command and past_of(SERVER).baseline else "failures"
    return remark_on(tonight, f"{why}, so a new baseline starts; still compared: {still}", kind=NOT_COMPARED)


def lost_gpus(plan: Plan, tonight: Sequence[Result], earlier: Sequence[Entry]) -> str | None:
    """Why tonight falls short of earlier nights on real GPUs, if it does."""
    tested = [result for result in tonight if result.verdict != "untestable"]
    profiles = [] if any(result.hardware.gpus for result in tested) else [plan.profile]
    if plan.why_this_profile:  # The user did not ask for the smaller one.
        profiles += LARGEST_FIRST[: LARGEST_FIRST.index(plan.profile)]
    if not (lost := [entry for entry in earlier if entry.gpus and entry.profile in profiles]):
        return None
    why = f"profile {lost[-1].profile} ran on {lost[-1].hardware} before, and cannot tonight"
    fix = f"; {plan.why_this_profile}; if that is meant, give --profile {plan.profile}"
    return why + fix if plan.why_this_profile else why
