"""A report, read: its scenario made safe, its machine and its failure."""

from dataclasses import dataclass
from typing import Any

from vrepro.errors import InputError
from vrepro.redaction import redact
from vrepro.scenario.paste import Choices, import_paste
from vrepro.scenario.paste.machine import Machine
from vrepro.scenario.paste.page import page_text
from vrepro.search.triage.guard import guarded
from vrepro.search.triage.result import Reported
from vrepro.search.triage.symptom import Symptom, read_symptom
from vrepro.text import printable


@dataclass(frozen=True)
class Report:
    text: str
    scenario: dict[str, Any]
    machine: Machine
    symptom: Symptom
    reported: Reported
    notes: list[str]
    withheld: list[str]
    """What only `--trust` lets run."""


def read_report(data: bytes, choices: Choices, *, link: str | None = None, trust: bool = False) -> Report:
    imported = import_paste(data, choices)
    text, machine, notes = page_text(data), imported.machine, list(imported.notes)
    scenario, withheld = (imported.scenario, []) if trust else guarded(imported.scenario)
    names = printable(redact(", ".join(dict.fromkeys(withheld))))[:1000]
    if not (scenario.get("model") or scenario.get("steps")):
        raise InputError(f"nothing is left to run without {names}; read the report, and then add --trust")
    if withheld:
        notes.append(f"left out, since they can load code, write files or reach other machines: {names}")
    symptom, build = read_symptom(text), imported.scenario.get("build", "")
    reported = Reported(
        link=link,
        model=scenario.get("model"),
        version=str(machine.version) if machine.version else None,
        commit=machine.commit,
        image=build.removeprefix("image:") if build.startswith("image:") else None,
        gpu=machine.gpu,
        kind=symptom.kind,
        title=symptom.title,
    )
    return Report(text, scenario, machine, symptom, reported, notes, withheld)
