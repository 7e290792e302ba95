"""A report, read: its failure, its machine, and its set-up, made safe and made whole."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from vrepro.errors import InputError
from vrepro.importer import Choices, import_paste
from vrepro.importer.guesses import OUTPUT_TOKENS
from vrepro.importer.known import Known
from vrepro.importer.machine import Machine
from vrepro.importer.page import page_text
from vrepro.importer.prose import SIZES, TENSOR_PARALLEL, Workaround
from vrepro.importer.settings import Evidence, Settings, Source, settings_of, spelled, with_settings
from vrepro.redaction import is_secret_name, redact
from vrepro.scenario import ScenarioFile, dump_yaml, parse_scenario
from vrepro.scenario.configs import config_for
from vrepro.scenario.load import FULL
from vrepro.search.triage.builds import Builds
from vrepro.search.triage.guard import Guarded, guarded_scenario, guarded_settings
from vrepro.search.triage.model_config import find_config, gpus_for
from vrepro.search.triage.result import Reported
from vrepro.search.triage.starting_point import beneath, recipe_settings
from vrepro.search.triage.symptom import Symptom, read_symptom
from vrepro.syntax.flags import whole_number
from vrepro.text import printable
from vrepro_backends.miniature.config import Config, first_of

REMOTE_CODE = "--trust-remote-code"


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
    is_trusted: bool
    builds: Builds
    known: Known
    config: Config | None
    """The model's, or None if it is out of reach."""
    has_command: bool
    sources: dict[str, Source]
    absent: set[str]
    """The settings that the report says were not set."""
    workarounds: list[Workaround]

    @property
    def settings(self) -> Settings:
        return settings_of(self.scenario)

    def allowed(self, settings: Settings) -> Guarded:
        return Guarded(settings) if self.is_trusted else guarded_settings(settings, self.known.vocabulary)

    def with_settings(self, settings: Settings, evidence: Evidence) -> Self:
        """`evidence` is that for those which change."""
        new = [name for name, value in settings.items() if self.settings.get(name) != value]
        sources = self.sources | dict.fromkeys(new, Source(evidence))
        return replace(self, scenario=with_settings(self.scenario, settings), sources=sources)

    def recipe(self) -> Guarded:
        """What vLLM's recipe adds to the report. What the report names as a workaround was not set."""
        model, stated = self.scenario.get("model", ""), self.settings
        whole = recipe_settings(self.known.recipes, model, self.machine.described, stated)
        helps = [change for one in self.workarounds for change in one.changes if not change.is_absent]
        absent = [*self.absent, *(one.name for one in helps if str(whole.get(one.name)) == str(one.value))]
        added = beneath(stated, whole, absent)
        # The recipe may be a later release's, so even a trusted one loses what this build lacks.
        guarded = guarded_settings(added, self.known.vocabulary)
        if self.is_trusted and REMOTE_CODE in added:
            return Guarded(guarded.settings | {REMOTE_CODE: True})
        return guarded


def scenario_file(document: dict[str, Any]) -> ScenarioFile:
    return parse_scenario(dump_yaml(json.loads(json.dumps(document))), "the report's scenario")


def corrects_the_report(setting: str) -> bool:
    """Such a `--set` belongs in the scenario. Laid over each run, it would undo a miniature's own keys."""
    section, _, name = setting.partition("=")[0].partition(".")
    return section in ("model", "flags", "env") and not is_secret_name(name) and redact(setting) == setting


def _corrected(report: Report, corrections: Sequence[str]) -> Report:
    document = scenario_file(report.scenario).resolve(FULL, corrections).to_document()
    removed = [one.removesuffix("=null") for one in corrections if one.endswith("=null")]
    absent = {name.replace("flags.", "--", 1).removeprefix("env.") for name in removed}
    named = {"model": document["model"]} if "model" in document else {}
    written = settings_of(scenario_file(report.scenario).resolve(FULL).to_document())
    given = {name: value for name, value in settings_of(document).items() if written.get(name) != value}
    kept = {name: value for name, value in report.settings.items() if name in settings_of(document)}
    report = replace(report, scenario=report.scenario | named, absent=report.absent | absent)
    return report.with_settings(kept | given, Evidence.GIVEN)


def _listed(names: Sequence[str]) -> str:
    return printable(redact(", ".join(dict.fromkeys(names))))[:1000]


def _with_a_starting_point(report: Report) -> Report:
    recipe, model = report.recipe(), report.scenario["model"]
    if recipe.settings:
        listed = _listed([spelled(*setting) for setting in recipe.settings.items()])
        report.notes.append(f"the report has no whole command, so vLLM's recipe for {model} adds: {listed}")
        report.withheld.extend(name for name in recipe.withheld if name == REMOTE_CODE)
        report = report.with_settings(recipe.settings | report.settings, Evidence.RECIPE)
    if any(size in report.settings for size in SIZES):
        return report
    if not report.config:
        fix = "it is 1 unless --set flags.tensor-parallel-size gives it"
        report.notes.append(f"the text gives no number of GPUs; {fix}")
        return report
    count = gpus_for(report.config, report.machine.described)
    report.notes.append(f"the text gives no number of GPUs; by its config the model needs {count}")
    sized = report.settings | {TENSOR_PARALLEL: str(count)}
    return report.with_settings(sized, Evidence.GUESS) if count > 1 else report


def _within_the_context(report: Report) -> Report:
    """A request that the server refuses would look like a failure."""
    flags = report.scenario.get("flags", {})
    context = whole_number(flags.get("max-model-len")) or first_of(
        report.config or {}, "max_position_embeddings"
    )
    for step in report.scenario.get("steps", []):
        traffic = step.get("requests") or step.get("bench")
        if traffic and OUTPUT_TOKENS < context < traffic["prompt_tokens"] + traffic["output_tokens"]:
            traffic["output_tokens"] = min(traffic["output_tokens"], OUTPUT_TOKENS)
            traffic["prompt_tokens"] = min(traffic["prompt_tokens"], context - traffic["output_tokens"])
            report.notes.append(f"the requests are cut to the model's context of {context:,} tokens")
    return report


def _hub_name(model: str, known: Known) -> str | None:
    """Of a folder on the reporter's machine."""
    is_a_folder = model.startswith(("/", ".", "~")) or model.count("/") != 1
    found = known.recipes.find(model) if is_a_folder and not os.path.exists(model) else None  # noqa: PTH110
    return found[0] if found else None


def read_report(
    data: bytes,
    choices: Choices,
    builds: Builds,
    *,
    link: str | None = None,
    trust: bool = False,
    corrections: Sequence[str] = (),
    hf_config: str | None = None,
) -> Report:
    text = page_text(data)
    symptom = read_symptom(text)
    known_for = functools.cache(lambda machine: builds.choose(machine, text, symptom, trust=trust))
    imported = import_paste(data, replace(choices, known=known_for))
    machine, notes, known = imported.machine, list(imported.notes), known_for(imported.machine)
    scenario, guarded = imported.scenario, Guarded()
    if not trust:
        scenario, guarded = guarded_scenario(scenario, known.vocabulary)
    if not (choices.model or scenario.get("model") or scenario.get("steps")):
        names = _listed(guarded.withheld)
        raise InputError(f"nothing is left to run without {names}; read the report, and then add --trust")
    notes += [
        f"the report sets this failure aside, so it does not count: {one.title}" for one in symptom.set_aside
    ]
    if guarded.unknown:
        notes.append(f"left out, since the build that runs does not take them: {_listed(guarded.unknown)}")
    if guarded.withheld:
        why = "only plain switches, numbers and choices run"
        notes.append(f"left out, since without --trust {why}: {_listed(guarded.withheld)}")
    helps = {
        one.name: one.value for way in imported.prose.workarounds for one in way.changes if not one.is_absent
    }
    kept = Guarded() if trust else guarded_settings(helps, known.vocabulary)
    if lost := [*kept.unknown, *kept.withheld]:
        notes.append(
            f"a workaround is not run, since this of it is unknown or needs --trust: {_listed(lost)}"
        )
    if model := choices.model or _hub_name(scenario.get("model", ""), known):
        notes += [] if choices.model else [f"the folder {scenario['model']} is taken to hold {model}"]
        scenario = scenario | {"model": model}
    build, source = imported.scenario.get("build", ""), scenario.get("model")
    source = (config_for(source, hf_config) if hf_config else None) or source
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
    prose = imported.prose
    report = Report(
        *(text, scenario, machine, symptom, reported, notes, guarded.withheld, trust, builds, known),
        config=find_config(source) if source else None,
        has_command=imported.has_command,
        sources=prose.sources,
        absent=prose.absent,
        workarounds=prose.workarounds,
    )
    report = _corrected(report, corrections) if corrections else report
    if "model" in report.scenario and not report.has_command:
        report = _with_a_starting_point(report)
    return _within_the_context(report)
