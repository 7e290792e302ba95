"""For `sweep --against`: which of the lines that differ between the two builds ran."""

import filecmp
from collections.abc import Mapping
from pathlib import Path

from vrepro.builds.spec import Checkout, Commit, parse_spec
from vrepro.nights.summary import Sweep
from vrepro.node.job.executed import read_lines
from vrepro.records import Result
from vrepro.runs import Plan
from vrepro.search.lines.changed import by_file, lines_of_all
from vrepro.search.sweep.cells import SweepCell

_MOST_FILES = 200


def recording_lines(plan: Plan, against: str) -> Plan:
    """Only for a patch or a repository: releases differ in too much, and tracing slows a run."""
    scenario = plan.scenario
    is_source = bool(scenario.build) and isinstance(parse_spec(scenario.build or ""), Checkout | Commit)
    is_diff = is_source or (scenario.build == against and bool(scenario.patches))
    return plan.with_hints(records_lines=is_diff and not scenario.needs.gpus)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def add_changed_lines(
    sweep: Sweep,
    theirs: Mapping[str, list[Result]],
    ours: Mapping[str, list[Result]],
    cells: Mapping[str, SweepCell],
    store: Path,
) -> None:
    pairs = [(base, run) for key, cell in cells.items() for run in ours[key] for base in theirs[cell.setting]]
    judged = [(base, run, read_lines(store / run.id)) for base, run in pairs if run.verdict != "untestable"]
    recorded = [(base, run, lines) for base, run, lines in judged if lines and base.build.tree]
    trees = {(Path(base.build.tree or ""), Path(run.build.tree or "")) for base, run, _ in recorded}
    if len(trees) != 1:
        return
    before, after = trees.pop()
    names = [str(path.relative_to(after)) for path in sorted(after.glob("vllm/**/*.py"))]
    _, changed, added = filecmp.cmpfiles(before, after, names, shallow=False)
    files = [file for file in (*changed, *added) if file != "vllm/_version.py"]
    if not (before.is_dir() and after.is_dir()):
        sweep.skipped.append("the changed lines, since only the cluster's nodes have the two builds")
    elif len(files) > _MOST_FILES:
        sweep.skipped.append(f"the changed lines, since {len(files)} files differ")
    else:
        lines = list(lines_of_all({file: (_text(before / file), _text(after / file)) for file in files}, []))
        ran = {
            line
            for line in lines
            if any(line.ran_in(executed, passed=run.verdict == "pass") for _, run, executed in recorded)
        }
        sweep.executed = by_file(line for line in lines if line in ran)
        sweep.not_executed = by_file(line for line in lines if line not in ran)
