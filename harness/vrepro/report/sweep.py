"""A sweep in words, changes first: one outline, which the terminal, Markdown and the site all follow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from vrepro.builds.spec import Current
from vrepro.nights.known import USUAL_FILE
from vrepro.nights.summary import NOT_COMPARED, Change, Findings, Remark, Sweep, Tested
from vrepro.report import markdown
from vrepro.report.figures import DRY_RUN, counted
from vrepro.report.terminal import TONE_STYLES
from vrepro.scenario import dump_yaml
from vrepro.search.sweep.cells import DEFAULT_BUILD
from vrepro.text import printable

_CHANGES = {"new_failure": "New failures", "regressed": "Regressed", "fixed": "Fixed", "improved": "Improved"}
_FLIPS_IN_TEXT = 3


@dataclass(frozen=True)
class Group:
    """One failure or change, with each scenario and build that showed it."""

    title: str
    remarks: list[Remark]


@dataclass(frozen=True)
class ReportSection:
    heading: str
    tone: str
    groups: list[Group]


def _grouped(remarks: Sequence[Remark]) -> list[Group]:
    groups: dict[str, Group] = {}
    for remark in remarks:
        # Missed expectations share a signature, but their titles hold the figures.
        key = remark.signature if remark.signature and remark.kind != "expectation" else remark.title
        groups.setdefault(key, Group(remark.title, [])).remarks.append(remark)
    return list(groups.values())


def _not_compared(sweep: Findings) -> list[Remark]:
    return [notice for notice in sweep.notices if notice.kind == NOT_COMPARED]


def outline(sweep: Findings) -> list[ReportSection]:
    parts: list[tuple[str, str, Sequence[Remark]]] = [
        (
            heading,
            "bad" if kind in ("new_failure", "regressed") else "good",
            [one for one in sweep.changes if one.change == kind],
        )
        for kind, heading in _CHANGES.items()
    ]
    parts += [
        ("Standing, and neither listed nor accepted", "bad", sweep.standing),
        ("Failures so far", "bad", (sweep.unfinished or []) if isinstance(sweep, Sweep) else []),
        ("Not compared with earlier nights", "note", _not_compared(sweep)),
        (
            "Other backends or kernels chosen",
            "note",
            [one for one in sweep.notices if one.kind != NOT_COMPARED],
        ),
        ("Known", "note", sweep.known),
        ("Flaky", "note", sweep.flaky),
        ("Could not be tested", "note", sweep.untestable),
    ]
    return [ReportSection(heading, tone, _grouped(remarks)) for heading, tone, remarks in parts if remarks]


def only_about(sections: Sequence[ReportSection], cell: Tested) -> list[ReportSection]:
    found = []
    for section in sections:
        groups = (Group(one.title, list(filter(cell.is_subject_of, one.remarks))) for one in section.groups)
        if kept := [group for group in groups if group.remarks]:
            found.append(ReportSection(section.heading, section.tone, kept))
    return found


def headline(sweep: Sweep) -> str:
    if sweep.unfinished is not None:
        return f"This sweep has not finished; {counted(len(sweep.unfinished), 'failure')} so far"
    if sweep.outcome == "untested" and all(cell.verdict in (None, "untestable") for cell in sweep.cells):
        return "Nothing could be tested"
    counts = {kind: sum(change.change == kind for change in sweep.changes) for kind in _CHANGES}
    words = [
        counted(count, "new failure") if kind == "new_failure" else f"{count} {kind}"
        for kind, count in counts.items()
        if count
    ]
    words += [f"{len(sweep.standing)} standing"] if sweep.standing else []
    rest = {"known": sweep.known, "flaky": sweep.flaky, "not compared": _not_compared(sweep)}
    rest["not tested"] = sweep.untestable
    first = ["Incomplete"] if sweep.outcome == "untested" else [] if words else ["No change"]
    first += [", ".join(words)] if words else []
    return "; ".join([*first, *(f"{len(found)} {name}" for name, found in rest.items() if found)])


def tone(sweep: Sweep) -> str:
    return (
        "bad" if sweep.unfinished else {"worse": "bad", "no_worse": "good", "untested": "note"}[sweep.outcome]
    )


def where(remark: Remark) -> str:
    since = remark.since_build if isinstance(remark, Change) else None
    parts = [
        remark.scenario,
        remark.profile,
        remark.backend,
        f"{since} → {remark.build}" if since else remark.build,
    ]
    notes = [", ".join(parts)]
    if remark.tries > 1:
        notes.append(f"failed {remark.failed} of {remark.tries}")
    if remark.first_seen:
        notes.append(f"since {remark.first_seen:%Y-%m-%d %H:%M} UTC")
    return "; ".join(notes)


def build_of(sweep: Sweep, asked: str) -> str:
    """What a build that was asked for turned out to be."""
    spec = sweep.builds[asked]
    if spec not in (DEFAULT_BUILD, str(Current())):
        return spec
    ran = (cell.build for cell in sweep.cells if cell.asked == asked)
    return next((build for build in ran if build != spec), spec)


def dry_note(sweep: Sweep) -> str | None:
    if not (dry := sum(cell.dry for cell in sweep.cells)):
        return None
    which = f"A dry {sweep.purpose}" if dry == len(sweep.cells) else f"{dry} of {len(sweep.cells)} ran dry"
    return f"{which}: {DRY_RUN}"


def footnotes(sweep: Sweep) -> Iterator[str]:
    builds = [
        asked if asked == (name := build_of(sweep, asked)) else f"{asked} = {name}" for asked in sweep.builds
    ]
    yield from filter(None, [dry_note(sweep)])
    runs = sum(len(one.runs) for cell in sweep.cells for one in (cell, cell.against) if one)
    yield " on ".join(filter(None, [counted(runs, "run"), ", ".join(builds)]))
    if sweep.unfinished is not None:
        yield "It is under way, was killed, or its summary is damaged"
    if sweep.purpose == "trial":
        yield "A trial of a patch: compared with the nights without it, and not kept as a night"
    yield from (f"Hardware: {hardware}" for hardware in sweep.hardware)
    yield from (f"Node {node} was set aside: {why}" for node, why in sweep.marked_nodes.items())
    yield from (f"Skipped: {why}" for why in sweep.skipped)


def advice(sweep: Sweep) -> Iterator[tuple[str, str]]:
    """What a person can do to make the sweep green: a sentence, and the text to copy."""
    red = [*(one for one in sweep.changes if one.is_bad), *sweep.standing, *sweep.untestable]
    red = [remark for remark in red if not remark.is_excused]
    if entries := list({str(one.entry): one.entry for one in red if one.entry}.values()):
        yield f"To list these as known, add them to {USUAL_FILE}:", dump_yaml({"bugs": entries}).rstrip()
    if sweep.purpose == "night" and (runs := dict.fromkeys(one.run for one in red if one.metric)):
        yield (
            "If a regression is intended, accept its run:",
            "\n".join(f"vrepro baseline --accept {run}" for run in runs),
        )
    if sweep.unseen:
        yield "These listed bugs no longer show, so their entries can go:", "\n".join(sweep.unseen)


def advice_markdown(sweep: Sweep) -> list[str]:
    return [
        f"{markdown.plain(sentence)}\n\n{markdown.code_block(text)}\n" for sentence, text in advice(sweep)
    ]


def _details(remark: Remark) -> Iterator[str]:
    yield from remark.links
    if isinstance(remark, Change):
        yield from filter(None, [remark.bisect_note])
        for flip in remark.flipped[:_FLIPS_IN_TEXT]:
            question, reply = (" ".join(text.split())[:80] for text in (flip.question, flip.after))
            yield f"now {'wrong' if flip.was_right else 'right'}: {question} → {reply}"


def print_sweep(output: Console, sweep: Sweep) -> None:
    output.print(headline(sweep), style=TONE_STYLES[tone(sweep)])
    for section in outline(sweep):
        output.print(f"\n{section.heading}", style=TONE_STYLES[section.tone])
        for group in section.groups:
            signature = f"  [{group.remarks[0].signature}]" if group.remarks[0].signature else ""
            output.print(Text.assemble(printable(f"  {group.title}"), (printable(signature), "dim")))
            for remark in group.remarks:
                output.print(
                    printable("\n      ".join([f"    {where(remark)}", *_details(remark)])), style="dim"
                )
    for sentence, text in advice(sweep):
        output.print(printable(f"\n{sentence}\n{text}"), soft_wrap=True)
    output.print(printable("\n".join(["", *footnotes(sweep)])), style="dim")


def sweep_markdown(sweep: Sweep) -> str:
    lines = [f"## {markdown.plain(f'{sweep.started:%Y-%m-%d}: {headline(sweep)}')}"]
    for section in outline(sweep):
        lines += ["", f"### {section.heading}", ""]
        for group in section.groups:
            lines.append(f"- **{markdown.plain(group.title)}**")
            for remark in group.remarks:
                lines.append(f"  - {markdown.plain(where(remark))}")
                lines += [f"    - {markdown.link_or_plain(detail)}" for detail in _details(remark)]
    return "\n".join(
        [*lines, "", *advice_markdown(sweep), "  \n".join(map(markdown.plain, footnotes(sweep))), ""]
    )
