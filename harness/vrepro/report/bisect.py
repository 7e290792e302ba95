"""A bisect on the terminal: its progress on standard error, and its answer."""

import time
from collections import Counter
from statistics import fmean
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from vrepro.diagnose.signature import printable
from vrepro.judge.verdict import figure
from vrepro.report.terminal import VERDICT_STYLES, console, print_rows
from vrepro.search.bisect.answer import Answer, Finding, RunRecord
from vrepro.search.bisect.bisection import Bisection
from vrepro.search.bisect.line import Line, short
from vrepro.search.bisect.symptoms import measures
from vrepro.search.driver import How, Strategy, Trial, Watcher

_STYLES = {"found": "bold green", "range": "bold yellow", "inconclusive": "bold yellow"}
_STAGES = {"search": "", "revert": "without ", "aiter": "AITER "}
_CONFIRMATIONS = {
    ("confirmed", "culprit"): "confirmed: the bad end is good with this commit reverted",
    ("confirmed", "fix"): "confirmed: the good end is bad with this commit reverted",
    (
        "refuted",
        "culprit",
    ): "the bad end is still bad with this commit reverted, so a later one does the same; "
    "bisect on from it, with the revert beside the journal as --patch",
    ("refuted", "fix"): "the good end is still good with this commit reverted, so a later one fixes it too",
}
_UNCONFIRMED = {
    "untestable": "the build with this commit reverted could not be tested, or fails in another way",
    "does_not_revert": "not run: the commit does not revert cleanly",
    "not_run": "not finished within the budget",
}
_MOST_FILES = 12


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe_line(line: Line) -> str:
    ends = f"good {short(line.builds[0])}, bad {short(line.builds[-1])}"
    return printable(
        " ".join(
            [f"{ends}: the {line.find} is sought among {_count(len(line.changes), line.unit)}.", *line.notes]
        )
    )


class BisectProgress(Watcher):
    """A line for each run, with what remains; on a terminal also a spinner for each run under way."""

    def __init__(self, width: int) -> None:
        self._console = console(stderr=True)
        self._width = width
        self._running: list[tuple[str, float]] = []
        self._phases: dict[str, str] = {}
        self._seconds: list[float] = []
        self._spinner = Spinner("dots")
        self._live = Live(
            console=self._console, get_renderable=self._render, transient=True, refresh_per_second=4
        )

    def _render(self) -> Group:
        mark = self._spinner.render(time.time())
        return Group(
            *(
                Text(f"  {mark} {short(key)}  {self._phases.get(key, '')}  {duration(time.time() - since)}")
                for key, since in list(self._running)
            )
        )

    def started(self, key: str) -> None:
        self._running.append((key, time.time()))

    def phase(self, key: str, name: str, detail: str) -> None:
        self._phases[key] = printable(f"{name} {detail}".strip())

    def _ended(self, key: str) -> None:
        self._running.remove(next(run for run in self._running if run[0] == key))

    def dropped(self, key: str, why: str) -> None:
        self._ended(key)
        self._console.print(f"     {short(key):<10} {printable(why)}", style="dim")

    def _remaining(self, search: Bisection) -> str:
        if search.is_settled():
            return "settled"
        if not search.symptom or not search.at(0):
            return "checking the ends"
        suspects, line = search.chooser.likely(), search.line
        ends = [short(line.changes[number - 1].name) for number in (suspects[0], suspects[-1])]
        span = "..".join(dict.fromkeys(ends[::-1] if line.find == "fix" else ends))
        rounds = -(-search.chooser.runs_left() // self._width)
        left = duration(rounds * fmean(self._seconds))
        return f"likely {span} ({_count(len(suspects), line.unit)}); about {left} left"

    def took(self, trial: Trial, strategy: Strategy, how: How) -> None:
        result, remarks = trial.result, []
        self._seconds.append(result.seconds)
        if how == "ran":
            self._ended(trial.key)
        if isinstance(strategy, Bisection):
            if (value := measures(result).get(strategy.aim.metric or "")) is not None:
                remarks.append(figure(value))
            elif result.failure and strategy.sign(result) != "bad":
                remarks.append(result.failure.title[:100])
            remarks.append(self._remaining(strategy))
        took = duration(result.seconds) if how == "ran" else how
        self._console.print(
            Text.assemble(
                f"{len(self._seconds):>4} {_STAGES[trial.stage]}{short(trial.key):<10} ",
                (f"{result.verdict:<10}", VERDICT_STYLES[result.verdict]),
                printable(f" {took:>8}  {'; '.join(remarks)}".rstrip()),
            )
        )

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()


def _print_finding(output: Console, finding: Finding, project: str) -> None:
    named = f"  {project} {finding.find}: {finding.culprit}" if finding.culprit else f"  {project}"
    # Rounded down: never more than was reached, and never a certainty.
    sure = f", {min(int(finding.confidence * 1000), 999) / 10:g}% sure" if finding.confidence else ""
    headline = (finding.outcome.upper().replace("_", " "), _STYLES.get(finding.outcome, "bold red"))
    output.print(Text.assemble(headline, (printable(named), "bold"), sure))
    rows: dict[str, str | None] = {}
    if finding.culprit and finding.commits:
        commit = finding.commits[0]
        more = [f"and {len(commit.files) - _MOST_FILES} more"] * (len(commit.files) > _MOST_FILES)
        rows["subject"] = commit.subject
        rows["pull request"] = f"#{commit.pull_request}" if commit.pull_request else None
        rows["files"] = "\n".join([*commit.files[:_MOST_FILES], *more])
    elif not finding.culprit:
        shown = [f"{short(commit.hash)} {commit.subject}" for commit in finding.commits] or finding.candidates
        hidden = len(finding.candidates) - len(shown)
        rows["candidates"] = "\n".join([*shown, *[f"and {hidden} more"] * bool(hidden)])
    print_rows(output, rows | {"why": finding.reason, "notes": "\n".join(finding.notes)})


def _run_table(runs: list[RunRecord]) -> str:
    """One row a build, in the order of their first runs."""
    by_build: dict[str, list[RunRecord]] = {}
    for run in runs:
        by_build.setdefault(_STAGES[run.stage] + short(run.build), []).append(run)
    width = max(map(len, by_build), default=0)
    rows = [f"{'build':<{width}}  bad  good  skip    time"]
    for name, its_runs in by_build.items():
        signs = Counter(run.sign.value for run in its_runs)
        remarks = [figure(run.value) for run in its_runs if run.value is not None]
        remarks += [run.title[:100] for run in its_runs if run.title and run.sign != "bad"]
        counts = "  ".join(f"{signs[sign] or '.':>{len(sign)}}" for sign in ("bad", "good", "skip"))
        seconds = duration(sum(run.seconds for run in its_runs))
        rows.append(f"{name:<{width}}  {counts}  {seconds:>6}  {', '.join(dict.fromkeys(remarks))}".rstrip())
    return "\n".join(rows)


def print_answer(output: Console, answer: Answer) -> None:
    _print_finding(output, answer, "vLLM")
    confirmation = answer.confirmation or ""
    revert = _CONFIRMATIONS.get((confirmation, answer.find)) or _UNCONFIRMED.get(confirmation)
    print_rows(output, {"revert": revert})
    if answer.aiter:
        _print_finding(output, answer.aiter, "AITER")
    reused = sum(run.reused for run in answer.runs)
    totals = [f"{len(answer.runs)}, which took {duration(sum(run.seconds for run in answer.runs))}"]
    totals += [f"{reused} of them earlier results"] * bool(reused)
    totals += [f"{answer.cancelled} more cancelled"] * bool(answer.cancelled)
    rows = {
        "scenario": f"{answer.scenario}, {answer.profile}, {answer.backend}",
        "symptom": answer.symptom,
        "runs": "\n".join(["; ".join(totals), _run_table(answer.runs)]),
        "hardware": "\n".join(answer.hardware),
        "marked nodes": "\n".join(f"{node}: {why}" for node, why in answer.marked_nodes.items()),
        "journal": answer.journal,
    }
    print_rows(output, rows)
