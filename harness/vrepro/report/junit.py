"""A sweep as JUnit XML. It has a failure or an error where, and only where, the exit code is not 0."""

import contextlib
import re
from pathlib import Path
from xml.etree import ElementTree

from vrepro.errors import InputError
from vrepro.nights.summary import Remark, Sweep
from vrepro.report.gate import place_of, remarks_on_diff
from vrepro.report.sweep import headline, where
from vrepro.store.folders import read_result
from vrepro.store.masking import known_secrets, masked_record

_NOT_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _excerpt(store: Path, run: str | None) -> str:
    with contextlib.suppress(InputError):
        if run and (failure := masked_record(read_result(store / run), known_secrets(store / run)).failure):
            return failure.excerpt
    return ""


def junit_xml(store: Path, sweep: Sweep) -> str:
    suite = ElementTree.Element("testsuite", name="vrepro", timestamp=f"{sweep.started:%Y-%m-%dT%H:%M:%S}")
    outcomes: list[tuple[str, list[Remark]]] = [
        (
            "failure",
            [*(one for one in sweep.changes if one.is_bad), *sweep.standing, *(sweep.unfinished or [])],
        ),
        ("error", [gap for gap in sweep.untestable if not gap.is_excused]),
        ("skipped", [*sweep.untestable, *sweep.known]),
    ]
    for cell in sweep.cells:
        name = f"{cell.profile}, {cell.backend}, {cell.build}"
        case = ElementTree.SubElement(
            suite, "testcase", classname=cell.scenario, name=name, time=f"{cell.seconds:.1f}"
        )
        for tag, remarks in outcomes:
            if found := [remark for remark in remarks if cell.is_subject_of(remark)]:
                outcome = ElementTree.SubElement(
                    case, tag, message="; ".join(remark.title for remark in found)
                )
                lines = [where(found[0]), *found[0].links, _excerpt(store, found[0].run)]
                outcome.text = "\n".join(filter(None, [*lines, found[0].command]))
                break
        ElementTree.SubElement(case, "system-out").text = "\n".join([*cell.runs, *sweep.hardware])
    for tag, remarks in outcomes[:2] if sweep.purpose == "gate" else ():
        for remark in remarks_on_diff(sweep, remarks):
            case = ElementTree.SubElement(suite, "testcase", classname=remark.scenario, name=remark.title)
            ElementTree.SubElement(case, tag, message=place_of(remark) + remark.title)
    for file in dict.fromkeys([*sweep.executed, *sweep.not_executed]):
        case = ElementTree.SubElement(suite, "testcase", classname=file, name="changed lines")
        if missed := sweep.not_executed.get(file):
            ElementTree.SubElement(case, "skipped", message=f"never ran: {', '.join(map(str, missed))}")
    if sweep.why_no_runs and not len(suite):  # Some readers refuse a suite with no case.
        ElementTree.SubElement(suite, "testcase", classname="vrepro", name=sweep.why_no_runs)
    if sweep.unfinished is not None:
        case = ElementTree.SubElement(suite, "testcase", classname="vrepro", name="sweep")
        ElementTree.SubElement(case, "error", message=headline(sweep))
    counts = {"tests": ".//testcase", "failures": ".//failure", "errors": ".//error", "skipped": ".//skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()} | {
        "time": str(sweep.seconds)
    }
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return _NOT_XML.sub("", ElementTree.tostring(suites, "unicode")) + "\n"
