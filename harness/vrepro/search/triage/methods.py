"""The kinds of run that could show a report's failure, cheapest first."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vrepro.builds.aiter import PINNED
from vrepro.cluster.cluster import Cluster
from vrepro.errors import InputError
from vrepro.gpus import ACCELERATORS
from vrepro.importer.mentions import AITER_SWITCH
from vrepro.importer.profiles import with_miniature
from vrepro.options import Options
from vrepro.paths import shipped_paths
from vrepro.scenario import ScenarioFile, load_scenario
from vrepro.scenario.dry import dry_overrides
from vrepro.scenario.files import MINIATURE_PREFIX, miniature_folder, miniature_names
from vrepro.scenario.load import FULL
from vrepro.scenario.parts import total_needs
from vrepro.search.triage.model_config import architectures_of, config_in
from vrepro.search.triage.reading import Report, scenario_file
from vrepro.search.triage.starting_point import is_on
from vrepro.search.triage.symptom import NEEDS_HARDWARE, REFERENCE_STEP, WRONG_OUTPUT
from vrepro.syntax.flags import whole_number
from vrepro.syntax.yaml_text import Mapping

# Two unequal prompts at once make a batch that mixes prefill and decode.
_TRAFFIC = {"count": 2, "concurrency": 2, "prompt_tokens": [100, 300], "output_tokens": 4}
_SHORTEST_CONTEXT = 512
_MOST = {"count": 4, "concurrency": 4, "output_tokens": 4}
_LONGEST_PROMPT_FOR_A_MINIATURE = 2000
_TRIES_ON_REAL_GPUS = 3
_OPENS_PORTS = "the real GPUs were not used: this set-up listens beyond loopback, which needs --trust"


@dataclass(frozen=True)
class Method:
    name: str
    """In words."""
    profile: str
    file: ScenarioFile
    options: Options
    rules_out: str
    """What a pass shows to be absent."""
    after_a_pass_of: str | None = None
    """It would only repeat the failure of the method with this profile."""
    unless_a_pass_of: str | None = None
    tries: int = 1
    setup: int = 1
    """Counts the set-ups that were tried, where vLLM refused the first."""

    @property
    def label(self) -> str:
        return f"{self.name}, set-up {self.setup}" if self.setup > 1 else self.name

    @property
    def is_real(self) -> bool:
        return self.profile == FULL


def on_real_gpus(report: Report) -> dict[str, Any]:
    """The scenario as it was reported. If the report names no GPU, any of AMD's will do."""
    needs = {"accelerator": list(ACCELERATORS)} | report.scenario.get("needs", {})
    return report.scenario | {"needs": needs}


def _short_steps(scenario: dict[str, Any], longest_prompt: int = 0) -> list[dict[str, Any]]:
    """On a CPU, a benchmark's thousand requests would take hours."""
    steps = []
    for step in scenario.get("steps", []):
        if traffic := step.get("requests") or step.get("bench"):
            traffic = traffic | {key: min(traffic[key], most) for key, most in _MOST.items()}
            for key in traffic.keys() & {"prompt_tokens", "shared_prefix_tokens"} if longest_prompt else ():
                traffic[key] = min(traffic[key], longest_prompt)
            steps += [] if {"requests": traffic} in steps else [{"requests": traffic}]
        elif "pytest" in step:
            steps.append(step)
    context = whole_number(scenario.get("flags", {}).get("max-model-len")) or _SHORTEST_CONTEXT
    return steps[:3] or [{"requests": _TRAFFIC if context >= _SHORTEST_CONTEXT else {"output_tokens": 4}}]


def _dry(report: Report, options: Options) -> Iterator[Method]:
    scenario, symptom = report.scenario, report.symptom

    def method(name: str, profile: str, rules_out: str, more: Options, after: str | None = None) -> Method:
        overrides = dry_overrides(profile, Mapping()) | {"describe": report.machine.described}
        file = scenario_file(
            scenario | {"profiles": {profile: overrides | {"steps": _short_steps(scenario)}}}
        )
        return Method(name, profile, file, without_aiter | more, rules_out, after)

    without_aiter = _without_aiter(options)
    compiles = not scenario.get("flags", {}).get("enforce-eager")
    if symptom.kind != "compile_failure":
        yield method("dry", "dry", "an exception, a refused shape or a stray index at the real size", {})
    if symptom.kind in (*NEEDS_HARDWARE, WRONG_OUTPUT):
        return
    uses_aiter = is_on(report.settings.get(AITER_SWITCH))
    if symptom.kind != "compile_failure" and (uses_aiter or "aiter/" in report.text):
        rules_out = "an error in AITER's own Python"
        yield method("dry, with AITER's own Python", "dry", rules_out, Options(aiter=PINNED) | options)
    if compiles or symptom.kind == "compile_failure":
        rules_out = "an error in torch.compile's passes, or a Triton kernel that does not compile"
        yield method("dry-compile", "dry-compile", rules_out, {}, after="dry")


def _without_aiter(options: Options) -> Options:
    options = options.copy()
    options.pop("aiter", None)
    options.pop("aiter_repo", None)
    return options


def _shipped_miniature(model: str, architectures: list[str]) -> str | None:
    """One of the same architecture. Without a config, a shipped scenario may pair one with the model."""
    for name in miniature_names():
        if (folder := miniature_folder(name)) and set(architectures) & set(
            architectures_of(config_in(folder))
        ):
            return name
    for path in () if architectures else shipped_paths().values():
        file = load_scenario(str(path))
        if "mini" in file.profiles and Path(str(file.document.get("model"))).name == Path(model).name:
            return name if (name := str(file.resolve("mini").model)) in miniature_names() else None
    return None


def _miniatures(report: Report, options: Options, architectures: list[str] | None) -> Iterator[Method]:
    scenario, steps = report.scenario, _short_steps(report.scenario, _LONGEST_PROMPT_FOR_A_MINIATURE)
    rules_out = "an error in loading a checkpoint, or a stray load in a Triton kernel, at a small size"
    if report.symptom.kind == WRONG_OUTPUT:
        steps = [{"name": REFERENCE_STEP, "logprobs": {"reference": "auto"}}]
        rules_out = "output that differs from a reference's at a small size"
    if steps != _short_steps(scenario) and report.symptom.kind != WRONG_OUTPUT:
        rules_out += f" and with prompts of at most {_LONGEST_PROMPT_FOR_A_MINIATURE:,} tokens"
    auto = None if architectures is None else f"{MINIATURE_PREFIX}auto"
    for name in filter(None, (auto, _shipped_miniature(scenario["model"], architectures or []))):
        with contextlib.suppress(InputError):
            document = with_miniature(scenario, report.machine, name)
            document["profiles"]["mini"]["steps"] = steps
            words = "a miniature shrunk from the config" if name == auto else f"the miniature {name}"
            file = scenario_file(document)
            yield Method(words, "mini", file, _without_aiter(options), rules_out, unless_a_pass_of="mini")


def methods_for(
    report: Report, cluster: Cluster, options: Options, architectures: list[str] | None
) -> list[Method]:
    """`architectures` is None if the model's config cannot be had."""
    methods: list[Method] = []
    if "model" not in report.scenario:
        described = {"needs": {"gpus": 0}, "describe": report.machine.described}
        file = scenario_file(report.scenario | {"profiles": {"mini": described}})
        methods.append(Method("the tests, on a described GPU", "mini", file, options, "an error in Python"))
    else:
        methods += _dry(report, options) if architectures is not None else []
        if report.symptom.kind not in set(NEEDS_HARDWARE) - {"gpu_memory_fault"} or not methods:
            methods += _miniatures(report, options, architectures)
    real = scenario_file(on_real_gpus(report))
    needs = total_needs(
        real.resolve(FULL, [one for one in options.get("settings", ()) if one.startswith("needs")])
    )
    transfer = report.scenario.get("transfer", {"connector": "nixl"})
    if (needs.nodes > 1 or transfer["connector"] != "nixl") and not report.is_trusted:
        if not cluster.lacks(needs) and _OPENS_PORTS not in report.notes:
            report.notes.append(_OPENS_PORTS)
    elif not cluster.lacks(needs):
        rules_out = "a failure that comes in most runs of this traffic"
        methods.append(Method("the real GPUs", FULL, real, options, rules_out, tries=_TRIES_ON_REAL_GPUS))
    return [method for method in methods if options.get("profile") in (None, method.profile)]
