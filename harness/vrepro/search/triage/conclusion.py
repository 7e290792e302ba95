"""What the attempts to reproduce a report come to, and what to do next."""

from vrepro.cluster.nodes import in_words
from vrepro.scenario.schema import Needs
from vrepro.search.triage.reading import REMOTE_CODE, Report
from vrepro.search.triage.result import Outcome, Triage, WorkaroundRun
from vrepro.search.triage.symptom import NEEDS_HARDWARE, SLOWNESS, WRONG_OUTPUT
from vrepro.search.triage.trials import Attempt, build_name

_ONLY_ON_HARDWARE = {
    "gpu_memory_fault": "add --locate-fault, which names the kernel",
    "stall": "a stall is stored with the stack of each process",
    "environment": "run `vrepro doctor` there first, since the log blames the machine",
    SLOWNESS: "give it a bench step, and compare two builds",
    WRONG_OUTPUT: "give it an eval step with an expected accuracy",
}


def _lacks_trust(report: Report, attempt: Attempt) -> bool:
    """Whether the run failed because we withheld the model's code."""
    failure = attempt.result.failure
    said = f"{failure.title} {failure.excerpt}" if failure else ""
    return REMOTE_CODE in report.withheld and any(
        words in said for words in ("trust_remote_code=True", REMOTE_CODE)
    )


def conclude(report: Report, attempts: list[Attempt], answer: Triage) -> Attempt | None:
    """Fills in the outcome, and returns the attempt that decided it."""

    def outcome_of(attempt: Attempt) -> Outcome:
        if report.symptom.shows_in(attempt.result):
            return "reproduced"
        if not attempt.has_tested or _lacks_trust(report, attempt):
            return "untestable"
        return "not_reproduced" if attempt.result.verdict == "pass" else "other_failure"

    def rank(attempt: Attempt) -> tuple[bool, bool, bool, bool]:
        # Another failure counts only on the likeliest build that ran: any old release has bugs of its own.
        outcome = outcome_of(attempt)
        return (
            outcome != "reproduced",
            outcome == "untestable",
            attempt.build != likeliest,
            outcome != "other_failure",
        )

    likeliest = next((one.build for one in attempts if outcome_of(one) != "untestable"), None)
    deciding = min(attempts, key=rank, default=None)
    answer.outcome = outcome_of(deciding) if deciding else "untestable"
    if deciding:
        result = deciding.result
        answer.run, answer.build, answer.profile = result.id, deciding.build, deciding.method.profile
        answer.hardware, answer.failure, answer.deviations = (
            str(result.hardware),
            result.failure,
            result.deviations,
        )
        if cause := report.symptom.cause_in(result):
            answer.reported.kind, answer.reported.title = cause.kind, cause.title
    answer.summary = _summary(report, deciding, answer.outcome)
    if answer.outcome != "reproduced":
        answer.findings += _ruled_out([one for one in attempts if one.result.verdict == "pass"])
        lacks_trust = any(_lacks_trust(report, one) for one in attempts)
        answer.next_step = _next_step(
            report, answer, lacks_trust, any(one.method.is_real for one in attempts)
        )
        if deciding and deciding.is_our_setup and not lacks_trust:
            answer.next_step = "Please post the whole command, with its variables, and the version of vLLM."
    return deciding


_WORKAROUNDS = {
    "pass": "It passes here too",
    "fails_as_reported": "Here it fails in the same way, so our run may have another cause",
    "fail": "Here it fails in another way",
    "untestable": "It could not be tested here",
    "not_run": "It was not run",
}


def add_workaround(report: Report, tried: WorkaroundRun, answer: Triage) -> None:
    """A failure that the report only describes is a loose match, which its workaround can refute."""
    answer.workarounds.append(tried)
    answer.findings.append(f"The report says that this works: {tried.change}. {_WORKAROUNDS[tried.outcome]}.")
    if tried.outcome == "fails_as_reported" and answer.outcome == "reproduced" and not report.symptom.causes:
        answer.outcome = "other_failure"
        answer.summary = (
            "Not the reported failure: a run fails, but so does the set-up that works for the reporter."
        )


def _summary(report: Report, deciding: Attempt | None, outcome: Outcome) -> str:
    if not deciding:
        return "Could not be tested: nothing ran."
    where = f"vLLM {build_name(deciding.build)} ({deciding.method.name})"
    title = deciding.result.failure.title if deciding.result.failure else ""
    if outcome == "reproduced":
        return f"Reproduced on {where}."
    if outcome == "untestable" and deciding.is_our_setup:
        return f"Could not be tested: our set-up does not get as far on {where} as the reporter's did."
    if outcome == "untestable":
        return f"Could not be tested: {title}"
    if (
        outcome == "other_failure"
        and deciding.result.failure
        and report.symptom.is_set_aside(deciding.result.failure)
    ):
        return f"Not reproduced: {where} stops earlier, on a failure that the report sets aside."
    is_as_given = report.has_command and deciding.method.setup == 1
    setup = "its command" if is_as_given else "a set-up made from its text"
    if outcome == "other_failure" and not report.symptom.kind:
        return f"The report quotes no failure to compare with, but {setup} fails on {where}."
    if outcome == "other_failure":
        return f"Not the reported failure: {setup} fails in another way on {where}."
    if report.symptom.kind in NEEDS_HARDWARE and not deciding.method.is_real:
        return (
            "Not reproduced: this kind of failure needs real hardware. That does not mean that it is fixed."
        )
    return "Not reproduced. That does not mean that it is fixed."


def _ruled_out(passes: list[Attempt]) -> list[str]:
    builds: dict[tuple[str, str], dict[str, None]] = {}
    for attempt in passes:
        builds.setdefault((attempt.method.name, attempt.method.rules_out), {})[build_name(attempt.build)] = (
            None
        )
    return [f"Ruled out on {', '.join(names)} ({name}): {what}." for (name, what), names in builds.items()]


def _next_step(report: Report, answer: Triage, lacks_trust: bool, ran_on_gpus: bool) -> str:
    if lacks_trust and answer.outcome == "untestable":
        return "The model needs its remote code. Read that code and the report, and then add --trust."
    if ran_on_gpus:
        return "Ask for the exact traffic, add it to the saved scenario as steps, and repeat the run."
    gpus = in_words(Needs.model_validate(report.scenario["needs"]))
    hint = _ONLY_ON_HARDWARE.get(report.symptom.kind or "")
    on_hardware = f"run the saved scenario on {gpus}{f'; {hint}' if hint else ''}."
    if answer.outcome == "untestable":
        return f"Fix that and run the same command again, or {on_hardware}"
    if answer.failure and answer.failure.kind == report.symptom.kind == "gpu_memory_fault":
        return f"This stray access may be the reported fault. To confirm that, {on_hardware}"
    return f"Next, {on_hardware}"
