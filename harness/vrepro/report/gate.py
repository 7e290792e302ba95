"""A gate as one table: each scenario on both builds, what differs, and the changed lines that never ran."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from vrepro.nights.summary import Remark, Sweep, Tested
from vrepro.report import markdown
from vrepro.report.figures import counted
from vrepro.report.sweep import advice_markdown, footnotes, headline, sweep_markdown

_CHANGES = {"new_failure": "WORSE", "regressed": "WORSE", "fixed": "fixed", "improved": "better"}


def differences(gate: Sweep, cell: Tested) -> list[str]:
    labelled = [(_CHANGES[change.change], change) for change in gate.changes]
    others = {
        "WORSE": gate.standing,
        "known": gate.known,
        "flaky": gate.flaky,
        "not tested": gate.untestable,
        "note": [] if cell.verdict == "fail" else gate.notices,  # A crash leaves kernels uncalled.
    }
    remarks = [*labelled, *((label, remark) for label, found in others.items() for remark in found)]
    lines = [f"{label}: {remark.title}" for label, remark in remarks if cell.is_subject_of(remark)]
    return lines + [one.bisect_note for one in gate.changes if one.bisect_note and cell.is_subject_of(one)]


def sides(gate: Sweep) -> tuple[str, str]:
    """The names of the other build and of ours."""
    theirs = (cell.against.build for cell in gate.cells if cell.against)
    return ", ".join(dict.fromkeys(theirs)), ", ".join(dict.fromkeys(cell.build for cell in gate.cells))


def verdict(cell: Tested | None) -> str:
    return (cell and cell.verdict) or "not run"


def remarks_on_diff(gate: Sweep, remarks: Iterable[Remark]) -> list[Remark]:
    """Those that are about no set-up."""
    return [one for one in remarks if not any(cell.is_subject_of(one) for cell in gate.cells)]


def _stretches(numbers: Sequence[int]) -> list[tuple[int, int]]:
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    return [(run[0][1], run[-1][1]) for run in (list(group) for _, group in groups)]


def listing(lines: Mapping[str, Sequence[int]]) -> str:
    def spans(numbers: Sequence[int]) -> str:
        return ", ".join(
            str(first) if first == last else f"{first}-{last}" for first, last in _stretches(numbers)
        )

    return "\n".join(f"{file}: {spans(numbers)}" for file, numbers in lines.items())


def place_of(remark: Remark) -> str:
    """Such as `vllm/envs.py:12: `, or nothing."""
    return f"{remark.file}{f':{remark.line}' if remark.line else ''}: " if remark.file else ""


def _count(lines: Mapping[str, Sequence[int]]) -> int:
    return sum(map(len, lines.values()))


def gate_headline(gate: Sweep) -> str:
    if gate.why_no_runs:
        return gate.why_no_runs
    ran, missed = _count(gate.executed), _count(gate.not_executed)
    lines = f"; {ran} of {counted(ran + missed, 'changed line')} ran" if ran + missed else ""
    return headline(gate) + lines


def _table(gate: Sweep) -> str:
    has_many = len({cell.asked for cell in gate.cells}) > 1
    rows = [
        [
            cell.scenario,
            ", ".join([cell.profile, cell.backend, *cell.settings, *([cell.build] if has_many else [])]),
            verdict(cell.against),
            verdict(cell),
            "; ".join(differences(gate, cell)) or "same",
        ]
        for cell in gate.cells
    ]
    return markdown.table(["Scenario", "Setting", *sides(gate), "Difference"], rows)


def _worse(gate: Sweep) -> list[Remark]:
    return [*(change for change in gate.changes if change.is_bad), *gate.standing]


def _gaps(gate: Sweep) -> list[Remark]:
    return [gap for gap in gate.untestable if not gap.is_excused]


def _sections(gate: Sweep) -> Iterator[str]:
    yield f"## {markdown.plain(gate_headline(gate))}"
    if gate.cells:
        yield _table(gate)
    for label, remarks in {"Worse": _worse(gate), "Not tested": _gaps(gate)}.items():
        own = remarks_on_diff(gate, remarks)
        for remark in (remark for remark in remarks if remark.command):
            yield f"**{label}:** {markdown.plain(place_of(remark) + remark.title)}"
            yield markdown.code_block(remark.command or "", "sh")
        if own:
            yield "\n".join(f"- **{label}:** {markdown.plain(place_of(one) + one.title)}" for one in own)
    for what, lines in {"never ran": gate.not_executed, "ran with no value checked": gate.only_dry}.items():
        if lines:
            yield f"**Changed lines that {what}:**\n\n{markdown.code_block(listing(lines))}"
    if not gate.why_no_runs:
        yield from (advice.rstrip("\n") for advice in advice_markdown(gate))
        yield "  \n".join(map(markdown.plain, footnotes(gate)))


def gate_markdown(gate: Sweep) -> str:
    return "\n\n".join(_sections(gate)) + "\n"


def _annotation(level: str, message: str, **place: object) -> str:
    def escaped(value: object, special: str) -> str:
        return re.sub(f"[%\r\n{special}]", lambda found: f"%{ord(found[0]):02X}", str(value))

    fields = ",".join(f"{name}={escaped(value, ':,')}" for name, value in place.items() if value)
    return f"::{level} {fields}::{escaped(message, '')}\n"


def gate_annotations(gate: Sweep) -> str:
    """As GitHub Actions reads them from a step's output."""
    found = [
        _annotation(level, remark.title, file=remark.file, line=remark.line, title="vrepro")
        for level, remarks in {"error": _worse(gate), "warning": _gaps(gate)}.items()
        for remark in remarks
    ]
    listed = {
        "Never ran on the described AMD GPU.": gate.not_executed,
        "Ran with no value checked.": gate.only_dry,
    }
    found += [
        _annotation("notice", message, file=file, line=first, endLine=last, title="vrepro")
        for message, lines in listed.items()
        for file, numbers in lines.items()
        for first, last in _stretches(numbers)
    ]
    return "".join(found)


def markdown_of(sweep: Sweep) -> str:
    return gate_markdown(sweep) if sweep.purpose == "gate" else sweep_markdown(sweep)
