"""A report, read: its scenario made safe, its machine and its failure."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vrepro.errors import InputError
from vrepro.importer import Choices, import_paste
from vrepro.importer.machine import Machine
from vrepro.importer.page import page_text
from vrepro.redaction import is_secret_name, redact
from vrepro.scenario import ScenarioFile, dump_yaml, parse_scenario
from vrepro.scenario.load import FULL
from vrepro.search.triage.guard import guarded
from vrepro.search.triage.result import Reported
from vrepro.search.triage.symptom import Symptom, read_symptom
from vrepro.syntax.flags import world_size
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
    is_trusted: bool = False


def scenario_file(document: dict[str, Any]) -> ScenarioFile:
    return parse_scenario(dump_yaml(json.loads(json.dumps(document))), "the report's scenario")


def corrects_the_report(setting: str) -> bool:
    """Such a `--set` belongs in the scenario. Laid over each run, it would undo a miniature's own keys."""
    section, _, name = setting.partition("=")[0].partition(".")
    return section in ("model", "flags", "env") and not is_secret_name(name) and redact(setting) == setting


def _corrected(scenario: dict[str, Any], corrections: Sequence[str]) -> dict[str, Any]:
    document = scenario_file(scenario).resolve(FULL, corrections).to_document()
    scenario = scenario | {key: document.get(key) for key in ("model", "env", "flags")}
    if scenario["model"]:
        scenario["needs"] = scenario["needs"] | {"gpus": world_size(scenario["flags"] or {})}
    return {key: value for key, value in scenario.items() if value}


def read_report(
    data: bytes,
    choices: Choices,
    *,
    link: str | None = None,
    trust: bool = False,
    corrections: Sequence[str] = (),
) -> Report:
    imported = import_paste(data, choices)
    text, machine, notes = page_text(data), imported.machine, list(imported.notes)
    scenario, withheld = (imported.scenario, []) if trust else guarded(imported.scenario)
    names = printable(redact(", ".join(dict.fromkeys(withheld))))[:1000]
    if not (choices.model or scenario.get("model") or scenario.get("steps")):
        raise InputError(f"nothing is left to run without {names}; read the report, and then add --trust")
    if withheld:
        notes.append(f"left out, since they can load code, write files or reach other machines: {names}")
    if corrections:
        scenario = _corrected(scenario | ({"model": choices.model} if choices.model else {}), corrections)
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
    return Report(text, scenario, machine, symptom, reported, notes, withheld, trust)
