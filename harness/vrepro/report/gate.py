"""A gate as one table: each scenario on both builds, and what differs."""

from vrepro.nights.summary import Sweep, Tested
from vrepro.report import markdown
from vrepro.report.sweep import advice_markdown, footnotes, headline, sweep_markdown

_CHANGES = {"new_failure": "WORSE", "regressed": "WORSE", "fixed": "fixed", "improved": "better"}


def differences(gate: Sweep, cell: Tested) -> list[str]:
    labelled = [(_CHANGES[change.change], change) for change in gate.changes]
    others = {
        "WORSE": gate.standing,
        "known": gate.known,
        "flaky": gate.flaky,
        "not tested": gate.untestable,
        "note": gate.notices,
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


def gate_markdown(gate: Sweep) -> str:
    has_many = len({cell.asked for cell in gate.cells}) > 1
    rows = [
        [
            cell.scenario,
            ", ".join([cell.profile, cell.backend, *([cell.build] if has_many else [])]),
            verdict(cell.against),
            verdict(cell),
            "; ".join(differences(gate, cell)) or "same",
        ]
        for cell in gate.cells
    ]
    table = markdown.table(["Scenario", "Setting", *sides(gate), "Difference"], rows)
    notes = "  \n".join(map(markdown.plain, footnotes(gate)))
    return "\n".join(
        [f"## {markdown.plain(headline(gate))}\n", f"{table}\n", *advice_markdown(gate), f"{notes}\n"]
    )


def markdown_of(sweep: Sweep) -> str:
    return gate_markdown(sweep) if sweep.purpose == "gate" else sweep_markdown(sweep)
