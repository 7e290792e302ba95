"""Adds to a gate's document what the diff itself calls for: lines that never ran, and where to look."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from vrepro.nights.summary import Change, Remark, Sweep, remark_on
from vrepro.search.gate.choice import Chooser
from vrepro.search.gate.exploration import Comparison, Exploration
from vrepro.search.gate.needs import may_change_values
from vrepro.search.gate.platforms import is_rocms_own
from vrepro.search.gate.setups import COMPILE, DRY
from vrepro.search.lines.changed import Line, by_file
from vrepro.store.folders import SCENARIO_FILE


def about_diff(title: str, file: str | None = None, line: int | None = None) -> Remark:
    """A remark that belongs to no set-up."""
    return Remark(
        scenario=file or "the diff", profile="", backend="", build="", title=title, file=file, line=line
    )


def syntax_failure(error: SyntaxError) -> Change:
    remark = about_diff(f"{type(error).__name__}: {error.msg}", error.filename, error.lineno)
    return Change(**dict(remark), change="new_failure")


def _place(comparison: Comparison, lines: Sequence[Line]) -> tuple[str | None, int | None]:
    """The innermost frame in a changed file; else the first changed line that ran."""
    files = {line.file for line in lines}
    ran = [line for line in lines if line.ran_in(comparison.lines, passed=False)]
    ran.sort(key=lambda line: not line.function)
    places = [
        *(one for one in comparison.frames if one[0] in files),
        *((one.file, one.number) for one in ran),
    ]
    return places[0] if places else (None, None)


def point_at_causes(
    sweep: Sweep, comparisons: Sequence[Comparison], lines: Sequence[Line], store: Path
) -> None:
    for cell, comparison in zip(sweep.cells, comparisons, strict=True):
        cell.settings = list(comparison.setup.settings)
        if not (head := comparison.head):
            continue
        if comparison.blames_diff and head.failure and not any(map(cell.is_subject_of, sweep.changes)):
            crash = remark_on(head, head.failure)
            sweep.untestable = [gap for gap in sweep.untestable if gap.key != crash.key]
            sweep.changes.append(Change(**dict(crash), change="new_failure"))
        scenario = str(store / head.id / SCENARIO_FILE)
        for remark in filter(cell.is_subject_of, [*sweep.changes, *sweep.standing, *sweep.untestable]):
            remark.file, remark.line = _place(comparison, lines)
            command = ["vrepro", "run", scenario, "--build", head.build.spec]
            if remark.metric and comparison.base:
                sides = ["--build", head.build.spec, "--against", comparison.base.build.spec]
                command = ["vrepro", "sweep", scenario, *sides]
            remark.command = shlex.join(command)
            remark.entry = None  # No entry excuses what a diff brings in.
        # What the diff makes possible cannot be asked of its base.
        if comparison.passed and comparison.base and comparison.base.verdict == "untestable":
            for gap in filter(cell.is_subject_of, sweep.untestable):
                gap.is_excused = True


def never_entered(exploration: Exploration, chooser: Chooser, lines: Sequence[Line]) -> Iterator[Remark]:
    missed = [line for line in lines if is_rocms_own(line) and not exploration.has_entered(line)]
    for line in reversed({(line.file, line.function): line for line in reversed(missed)}.values()):
        scope = line.function and line.source.scope_of(line.function)
        title = f"no set-up entered {scope}" if scope else "no set-up imported this file"
        if why := exploration.why_patched(line):
            title += f", which the described GPU patches: {why}"
        elif chooser.lacks_model_for(line.file):
            title += "; give a config of this architecture with --hf-config"
        yield about_diff(title, line.file, line.number)


def add_lines(sweep: Sweep, exploration: Exploration, lines: Sequence[Line]) -> None:
    computing = [one for one in exploration.comparisons.values() if one.setup.profile not in (DRY, COMPILE)]
    executed = list(filter(exploration.has_run, lines))
    sweep.executed = by_file(executed)
    sweep.not_executed = by_file(line for line in lines if not exploration.has_run(line))
    if exploration.found_failure:
        return
    unvalued = (line for line in executed if not any(one.ran(line) for one in computing))
    sweep.only_dry = by_file(filter(may_change_values, unvalued))


def notes_on(exploration: Exploration, chooser: Chooser) -> Iterator[str]:
    for one in exploration.comparisons.values():
        if one.is_unfit and one.head and one.head.failure:
            yield f"{one.setup}, which does no better on the base: {one.head.failure.title}"
        elif one.head and not one.counts:
            yield f"{one.setup}, which ran no further changed line"
    if chooser.without_config:
        yield f"{', '.join(chooser.without_config)}: the Hub gave no config; give one with --hf-config"
    if exploration.found_failure:
        yield "all other set-ups, after the first failure"
    elif exploration.gave_up:
        yield "further guesses, after many in vain; with --max-time the gate goes on until then"
