"""A triage as a comment to post on the report, and its progress on standard error."""

import re
from collections.abc import Callable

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


def reported_in_words(reported: Reported) -> str:
    version = reported.version or (reported.commit and reported.commit[:9])
    parts = [reported.model, version and f"vLLM {version}", reported.gpu]
    return f"{', '.join(filter(None, parts))}: {reported.title or 'no failure is quoted'}".removeprefix(": ")


def _ending(run: TriageRun) -> str:
    if run.shows_it or not run.title:
        return "fails as reported" if run.shows_it else "passes"
    return f"{'another failure' if run.verdict == 'fail' else 'untestable'}: {run.title[:_LONGEST_TITLE]}"


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _bullets(sentences: list[str]) -> str:
    return "\n".join(f"- {plain(sentence)}" for sentence in sentences)


def _scenario(answer: Triage) -> str:
    """Without the folders of the machine that made it."""
    text = re.sub(r"(?m)^hf_config: /.*\n(?:  .*\n)*", "", answer.scenario_text)
    text = re.sub(r"(?m)^(build|aiter): /.*@", r"\1: REPO@", text)
    options = (answer.command or "").rpartition(".yaml")[2].lstrip("'")
    return f"{code_block(text, 'yaml')}\n\n{code_block(f'vrepro run scenario.yaml{options}', 'sh')}"


def triage_markdown(answer: Triage) -> str:
    findings = list(answer.findings)
    if answer.unfinished:
        findings.append(f"Not finished: {', '.join(STAGES[stage] for stage in answer.unfinished)}.")
    shows_failure = answer.failure and answer.outcome != "untestable"
    runs = [run for run in answer.runs if run.stage != "shrink"]
    rows = [[run.build, run.method, _ending(run), duration(run.seconds)] for run in runs]
    differences = [note[:1].upper() + note[1:] for note in answer.notes] + answer.deviations
    parts = [
        f"**{plain(answer.summary)}**",
        code_block(answer.failure.title) if answer.failure and shows_failure else "",
        f"The report: {plain(reported_in_words(answer.reported))}" if answer.outcome != "reproduced" else "",
        _bullets(findings),
        plain(answer.next_step or ""),
        f"Hardware: {plain(answer.hardware)}." if answer.hardware and answer.outcome != "untestable" else "",
        table(["vLLM", "Run", "Result", "Time"], rows) if rows else "",
        _folded("The scenario", _scenario(answer)) if answer.scenario_text else "",
        _folded("How the runs differ from the report", _bullets(differences)) if differences else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


class TriageProgress(SearchProgress, TriageWatcher):
    _stage: Stage | None = None

    def stage(self, stage: Stage, label: Callable[[str], str] = str) -> None:
        if stage != self._stage:
            self._console.print(STAGES[stage], style="bold")
        self._stage, self._label = stage, label

    def say(self, sentence: str) -> None:
        self._console.print(printable(f"     {sentence}"), markup=False)
