"""A triage as a comment to post on the report, and its progress on standard error."""

import re
from collections.abc import Callable
from pathlib import Path

from vrepro.report.figures import duration
from vrepro.report.markdown import code_block, plain, table
from vrepro.report.progress import SearchProgress
from vrepro.search.triage.result import Reported, Stage, Triage, TriageRun
from vrepro.search.triage.stages import TriageWatcher
from vrepro.text import printable

STAGES: dict[Stage, str] = {
    "reproduce": "reproducing",
    "fix": "searching for the fix",
    "culprit": "searching for the culprit",
    "shrink": "shrinking",
}
_LONGEST_TITLE = 120
_ABSOLUTE_PATH = re.compile(r"(?:file://|(?<![\w/.:…-]))~?(?:/[\w.@+=-]+){2,}")


def _subject(reported: Reported) -> str:
    version = reported.version or (reported.commit and reported.commit[:9])
    return ", ".join(filter(None, [reported.model, version and f"vLLM {version}", reported.gpu]))


def reported_in_words(reported: Reported) -> str:
    return f"{_subject(reported)}: {reported.title or 'no failure is quoted'}".removeprefix(": ")


def _ending(run: TriageRun) -> str:
    if run.shows_it or not run.title:
        return "fails as reported" if run.shows_it else "passes"
    how = (
        "our set-up stops"
        if run.is_our_setup
        else "another failure"
        if run.verdict == "fail"
        else "untestable"
    )
    return f"{how}: {_pathless(run.title)[:_LONGEST_TITLE]}"


def _pathless(text: str) -> str:
    """Of a path only the last name is kept, or the part inside vLLM or AITER."""

    def shortened(path: re.Match[str]) -> str:
        inside = re.search(r".*/((?:vllm|aiter)/.+\.py)", path[0])
        return inside[1] if inside else f"…/{Path(path[0]).name}"

    return _ABSOLUTE_PATH.sub(shortened, text)


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _bullets(sentences: list[str]) -> str:
    return "\n".join(f"- {plain(_pathless(one[:1].upper() + one[1:]))}" for one in sentences)


def _settings_table(answer: Triage) -> str:
    rows = [[one.name, _pathless(one.value), one.source] for one in answer.understood]
    return table(["Setting", "Value", "From"], rows) if rows else ""


def _failures(answer: Triage) -> str:
    """The reported one beside ours."""
    deciding = next((run for run in answer.runs if run.id == answer.run), None)
    ours = "no run got far enough to tell"
    if deciding and answer.outcome != "untestable":
        ours = answer.failure.title if answer.failure else "no failure"
    theirs = answer.reported.title or "no failure is quoted"
    return code_block(_pathless(f"Reported: {theirs}\nHere:     {ours}"))


def triage_markdown(answer: Triage) -> str:
    findings = list(answer.findings)
    if answer.unfinished:
        findings.append(f"Not finished: {', '.join(STAGES[stage] for stage in answer.unfinished)}.")
    runs = [run for run in answer.runs if run.stage != "shrink"]
    rows = [[run.build, run.method, _ending(run), duration(run.seconds)] for run in runs]
    scenario = f"{code_block(answer.posted_scenario, 'yaml')}\n\n{code_block(answer.posted_command, 'sh')}"
    reading = [plain(_pathless(_subject(answer.reported))), _settings_table(answer), _bullets(answer.notes)]
    parts = [
        f"**{plain(_pathless(answer.summary))}**",
        _failures(answer),
        _bullets(findings),
        plain(answer.next_step or ""),
        f"Hardware: {plain(answer.hardware)}." if answer.hardware and answer.outcome != "untestable" else "",
        table(["vLLM", "Run", "Result", "Time"], rows) if rows else "",
        _folded("The scenario", scenario) if answer.posted_scenario else "",
        _folded("What was read from the report", "\n\n".join(filter(None, reading))),
        _folded("How the run differs from the report", _bullets(answer.deviations))
        if answer.deviations
        else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def reading_markdown(answer: Triage) -> str:
    """The answer of `--until read`."""
    facts = [f"The report: {reported_in_words(answer.reported)}", f"The build to try first: {answer.build}"]
    facts += [f"Said to work: {one.change}" for one in answer.workarounds]
    parts = [f"**{answer.summary}**", _bullets(facts), _settings_table(answer), _bullets(answer.notes)]
    return "\n\n".join(filter(None, [*parts, code_block(answer.scenario_text, "yaml")])) + "\n"


class TriageProgress(SearchProgress, TriageWatcher):
    _stage: Stage | None = None

    def stage(self, stage: Stage, label: Callable[[str], str] = str) -> None:
        if stage != self._stage:
            self._console.print(STAGES[stage], style="bold")
        self._stage, self._label = stage, label

    def say(self, sentence: str) -> None:
        self._console.print(printable(f"     {sentence}"), markup=False)
