"""A bisect on the terminal: its progress on standard error, and its answer."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from rich.console import Console
from rich.text import Text

from vrepro.judge.verdict import format_number
from vrepro.report.figures import counted, duration, sureness
from vrepro.report.progress import SearchProgress
from vrepro.report.terminal import TONE_STYLES, print_rows
from vrepro.search.bisect.bisection import Bisection
from vrepro.search.bisect.build_range import BuildRange, short
from vrepro.search.bisect.result import BisectResult, RangeResult, RunRecord
from vrepro.search.bisect.symptoms import measures
from vrepro.search.driver import How, Strategy, Trial
from vrepro.text import printable

_TONES = {"found": "good", "range": "note", "inconclusive": "note"}
_STAGES = {"dry": "dry ", "search": "", "parent": "", "dropped": "", "revert": "without ", "aiter": "AITER "}
_CONFIRMATIONS = {
    ("confirmed", "culprit"): "confirmed: the bad end is good with this commit reverted",
    ("confirmed", "fix"): "confirmed: the good end is bad with this commit reverted",
    ("refuted", "culprit"): "the bad end is still bad with this commit reverted, so a later one does the "
    "same; bisect on from it, with the revert beside the journal as --patch",
    ("refuted", "fix"): "the good end is still good with this commit reverted, so a later one fixes it too",
}
_UNCONFIRMED = {
    "untestable": "the build with this commit reverted could not be tested, or fails in another way",
    "does_not_revert": "not run: the commit does not revert cleanly",
    "not_run": "not finished within the budget",
}
_MOST_FILES = 12


def describe_range(build_range: BuildRange) -> str:
    ends = f"good {short(build_range.builds[0])}, bad {short(build_range.builds[-1])}"
    among = counted(len(build_range.changes), build_range.unit)
    return printable(" ".join([f"{ends}: searching {among} for the {build_range.find}.", *build_range.notes]))


class BisectProgress(SearchProgress):
    """Also shows the likely range and the time left."""

    def __init__(self, width: int, *, quiet: bool = False) -> None:
        super().__init__(short, quiet=quiet)
        self._width = width
        self._has_offered = False

    def took(self, trial: Trial, strategy: Strategy, how: How) -> None:
        super().took(trial, strategy, how)
        lead = strategy.dry_lead if isinstance(strategy, Bisection) else None
        if lead and not lead.was_searched and not self._has_offered:
            self._has_offered = True
            self._console.print(
                "This failure also shows in a dry run. To search there, so that the GPUs only confirm the "
                "answer, stop and add --dry-first; the runs so far are kept.",
                style="bold",
            )

    def _remaining(self, search: Bisection) -> str:
        if search.is_settled():
            return "settled"
        if not search.symptom or not search.at(0):
            return "checking the ends"
        suspects, build_range = search.chooser.likely(), search.build_range
        ends = [short(build_range.changes[number - 1].name) for number in (suspects[0], suspects[-1])]
        span = "..".join(dict.fromkeys(ends[::-1] if build_range.find == "fix" else ends))
        rounds = -(-search.chooser.runs_left() // self._width)
        left = duration(rounds * fmean(self._seconds))
        return f"likely {span} ({counted(len(suspects), build_range.unit)}); about {left} left"

    def name_of(self, trial: Trial) -> str:
        return _STAGES[trial.stage] + short(trial.key)

    def remarks(self, trial: Trial, strategy: Strategy) -> list[str]:
        if not isinstance(strategy, Bisection):
            return []
        if (value := measures(trial.result).get(strategy.target.metric or "")) is not None:
            return [format_number(value), self._remaining(strategy)]
        is_other = strategy.classify(trial.result) != "bad"
        return [*(super().remarks(trial, strategy) if is_other else []), self._remaining(strategy)]


@dataclass(frozen=True)
class Finding:
    """The answer for one project, as the terminal and the site both show it."""

    outcome: str
    tone: str
    subject: str
    rows: dict[str, str | None]


def _finding(found: RangeResult, project: str, *, is_refuted: bool = False) -> Finding:
    subject = f"{project} {found.find}: {found.culprit}" if found.culprit else project
    subject += f", {sureness(found.confidence)} sure" if found.confidence else ""
    subject += ", but reverting it is not enough" if is_refuted else ""
    rows: dict[str, str | None] = {}
    if found.culprit and found.commits:
        commit = found.commits[0]
        more = [f"and {len(commit.files) - _MOST_FILES} more"] if len(commit.files) > _MOST_FILES else []
        rows["subject"] = commit.subject
        rows["pull request"] = f"#{commit.pull_request}" if commit.pull_request else None
        rows["files"] = "\n".join([*commit.files[:_MOST_FILES], *more])
    elif not found.culprit:
        shown = [f"{short(commit.hash)} {commit.subject}" for commit in found.commits] or found.candidates
        hidden = len(found.candidates) - len(shown)
        rows["candidates"] = "\n".join([*shown, f"and {hidden} more"] if hidden else shown)
    rows |= {"why": found.reason, "notes": "\n".join(found.notes)}
    tone = "note" if is_refuted else _TONES.get(found.outcome, "bad")
    return Finding(found.outcome.upper().replace("_", " "), tone, subject, rows)


def findings(answer: BisectResult) -> list[Finding]:
    confirmation = answer.confirmation or ""
    first = _finding(answer, "vLLM", is_refuted=confirmation == "refuted")
    if answer.other_backends:
        first.rows["backend"] = f"{answer.backend}; the search went on from bundled to upstream"
    first.rows["revert"] = _CONFIRMATIONS.get((confirmation, answer.find)) or _UNCONFIRMED.get(confirmation)
    return [first, *([_finding(answer.aiter, "AITER")] if answer.aiter else [])]


def run_name(run: RunRecord, answer: BisectResult) -> str:
    name = _STAGES[run.stage] + short(run.build)
    return f"{name}, {run.backend}" if answer.other_backends else name


def _run_table(answer: BisectResult) -> str:
    """One row a build, in the order of their first runs."""
    by_build: dict[str, list[RunRecord]] = {}
    for run in answer.runs:
        by_build.setdefault(run_name(run, answer), []).append(run)
    width = max(map(len, by_build), default=0)
    rows = [f"{'build':<{width}}  bad  good  skip    time"]
    for name, its_runs in by_build.items():
        signs = Counter(run.sign.value for run in its_runs)
        remarks = [format_number(run.value) for run in its_runs if run.value is not None]
        remarks += [run.title[:100] for run in its_runs if run.title and run.sign != "bad"]
        counts = "  ".join(f"{signs[sign] or '.':>{len(sign)}}" for sign in ("bad", "good", "skip"))
        seconds = duration(sum(run.seconds for run in its_runs))
        rows.append(f"{name:<{width}}  {counts}  {seconds:>6}  {', '.join(dict.fromkeys(remarks))}".rstrip())
    return "\n".join(rows)


def search_rows(answer: BisectResult) -> dict[str, str | None]:
    reused = sum(run.reused for run in answer.runs)
    totals = [f"{len(answer.runs)}, which took {duration(sum(run.seconds for run in answer.runs))}"]
    totals += [f"{reused} of them earlier results"] if reused else []
    totals += [f"{answer.cancelled} more cancelled"] if answer.cancelled else []
    return {
        "scenario": f"{answer.scenario}, {answer.profile}, {answer.backend}",
        **{f"under {backend}": other.reason for backend, other in answer.other_backends.items()},
        "symptom": answer.symptom,
        "runs": "; ".join(totals),
        "hardware": "\n".join(answer.hardware),
        "marked nodes": "\n".join(f"{node}: {why}" for node, why in answer.marked_nodes.items()),
    }


def print_bisect(output: Console, answer: BisectResult) -> None:
    for finding in findings(answer):
        subject = (printable(f"  {finding.subject}"), "bold")
        output.print(Text.assemble((finding.outcome, TONE_STYLES[finding.tone]), subject))
        print_rows(output, finding.rows)
    rows = search_rows(answer)
    print_rows(output, rows | {"runs": f"{rows['runs']}\n{_run_table(answer)}", "journal": answer.journal})
