"""The built-in profiles `dry` and `dry-compile`: the real model and flags, with no weights and no values."""

import json
from pathlib import Path

from vrepro.errors import InputError
from vrepro.scenario.parts import parts_of
from vrepro.scenario.schema import AUTO, Expect, Scenario
from vrepro.steps import Step
from vrepro.syntax.flags import world_size
from vrepro.syntax.yaml_text import Mapping
from vrepro.text import read_text
from vrepro_backends.gpus import DEFAULT_GPU, GPUS

DRY_PROFILES = ("dry", "dry-compile")
_LARGEST_CONFIG_MEGABYTES = 20  # a list of layers that are not quantized can be long
_NEED_VALUES_OR_A_GPU = ("accuracy", "boot_seconds", "late_compiles", "ops", "transferred_share")
_TIMINGS = ("seconds", "throughput")


def dry_overrides(profile: str, top_level: Mapping) -> Mapping:
    """What a scenario would write under `profiles` to get this one."""
    needs = top_level.get("needs")
    named = needs.get("accelerator") if isinstance(needs, Mapping) else None
    wanted = [*(named if isinstance(named, list) else [named]), top_level.get("describe")]
    overrides = {
        "needs": {"gpus": 0},
        "describe": next((name for name in wanted if isinstance(name, str) and name in GPUS), DEFAULT_GPU),
        # The bundled backend is made of kernels, and a dry run skips those.
        "backend": "upstream",
        "dry": {"compile": profile == "dry-compile"},
    }
    return _mapping(overrides, f"the profile {profile}")


def _mapping(values: dict, place: str) -> Mapping:
    mapping = Mapping(place)
    for key, value in values.items():
        mapping.put(key, _mapping(value, place) if isinstance(value, dict) else value, place)
    return mapping


def local_config(scenario: Scenario) -> Path | None:
    """The `config.json` that a dry run or `mini/auto` will read, if it is on this machine."""
    path = Path(scenario.hf_config or scenario.model or "")
    if not ((scenario.dry or scenario.model == AUTO) and path.is_absolute() and path.exists()):
        return None
    return path / "config.json" if path.is_dir() else path


def check_dry_run(scenario: Scenario) -> None:
    """Refuses what is sure to go wrong, before a server is started for it."""
    assert scenario.dry
    ranks = min(world_size(part.scenario.flags) for part in parts_of(scenario))
    if scenario.dry.rank is not None and scenario.dry.rank >= ranks:
        raise InputError(f"dry.rank is {scenario.dry.rank}, but the flags ask for ranks 0 to {ranks - 1}")
    if not (path := local_config(scenario)):
        return
    fix = "give the model's own config.json with --hf-config"
    if not path.is_file():
        raise InputError(f"{path.parent} holds no config.json; {fix}")
    try:
        config = json.loads(read_text(path, _LARGEST_CONFIG_MEGABYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no valid JSON ({error}); {fix}") from None
    if not (isinstance(config, dict) and config.keys() & {"architectures", "model_type"}):
        raise InputError(f"{path} names no 'architectures' and no 'model_type'; {fix}")


def without_values(scenario: Scenario) -> tuple[Scenario, list[str]]:
    """The scenario less all that a dry run cannot judge, and a sentence for each thing that was left out."""
    notes, steps = [], []
    unjudged = [name for name in _NEED_VALUES_OR_A_GPU if getattr(scenario.expect, name)]
    for name, step in scenario.named_steps.items():
        timings = [key for key in _TIMINGS if getattr(step.expect, key)]
        unjudged += [f"{key} of {name}" for key in timings]
        expect = step.expect.model_copy(update=dict.fromkeys(timings))
        if dry := step.action.without_values(name):
            notes.append(dry.note)
            step, expect = Step.of(name, dry.action), expect if dry.keeps_expectations else type(expect)()
        steps.append(step.model_copy(update={"expect": expect}))
    if unjudged:
        notes.append(f"These expectations need values or a GPU, and were not judged: {', '.join(unjudged)}.")
    kept = {name: value for name, value in scenario.expect if name not in _NEED_VALUES_OR_A_GPU}
    return scenario.model_copy(
        update={"steps": steps if scenario.steps else [], "expect": Expect(**kept)}
    ), notes
