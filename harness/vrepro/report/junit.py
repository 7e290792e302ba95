"""A sweep as JUnit XML. As with its exit code, only what is new is a failure."""

import re
from xml.etree import ElementTree

from vrepro.report.sweep import where
from vrepro.search.sweep.summary import Remark, Sweep, Tested

_NOT_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _is_about(remark: Remark, cell: Tested) -> bool:
    if remark.run:
        return remark.run in cell.runs
    return (remark.scenario, remark.backend, remark.build) == (cell.scenario, cell.backend, cell.build)


def junit_xml(sweep: Sweep, excerpts: dict[str, str]) -> str:
    """`excerpts` holds the log lines of failures, by run."""
    suite = ElementTree.Element("testsuite", name="vrepro", timestamp=f"{sweep.started:%Y-%m-%dT%H:%M:%S}")
    outcomes: list[tuple[str, list[Remark]]] = [
        ("failure", [change for change in sweep.changes if change.is_bad]),
        ("error" if sweep.outcome == "untested" else "skipped", sweep.untestable),
        ("skipped", [*sweep.known, *sweep.flaky]),
    ]
    for cell in sweep.cells:
        name = f"{cell.profile}, {cell.backend}, {cell.build}"
        case = ElementTree.SubElement(
            suite, "testcase", classname=cell.scenario, name=name, time=f"{cell.seconds:.1f}"
        )
        for tag, remarks in outcomes:
            if found := [remark for remark in remarks if _is_about(remark, cell)]:
                outcome = ElementTree.SubElement(
                    case, tag, message="; ".join(remark.title for remark in found)
                )
                lines = [where(found[0]), *found[0].links, excerpts.get(found[0].run or "", "")]
                outcome.text = "\n".join(lines)
                break
        ElementTree.SubElement(case, "system-out").text = "\n".join([*cell.runs, *sweep.hardware])
    counts = {"tests": ".//testcase", "failures": ".//failure", "errors": ".//error", "skipped": ".//skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()} | {
        "time": str(sweep.seconds)
    }
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return _NOT_XML.sub("", ElementTree.tostring(suites, "unicode")) + "\n"
