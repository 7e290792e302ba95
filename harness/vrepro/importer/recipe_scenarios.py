"""A build's recipes as scenarios: `recipe:ORG/NAME[@GPU][+CHOICE]`, and the tag `recipes`."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.version import Version

from vrepro.builds.cache import Cache
from vrepro.builds.releases import LATEST, newest_release
from vrepro.builds.source_files import source_files
from vrepro.builds.spec import PINNED_RELEASE, BuildSpec, Current, Image, Release, parse_spec
from vrepro.errors import InputError
from vrepro.importer.layout import on_a_cpu, sized
from vrepro.importer.recipe import Recipe
from vrepro.paths import shipped_scenarios
from vrepro.scenario import ScenarioFile, dump_yaml, load_scenario, parse_scenario
from vrepro.scenario.dry import DRY_PROFILES
from vrepro.scenario.schema import AUTO
from vrepro.text import read_text, suggestion
from vrepro_backends.gpus import GPUS

PREFIX, TAG = "recipe:", "recipes"
REMOTE_CODE = "trust-remote-code"
MINIATURE_STEPS = [{"name": "reference", "logprobs": {"reference": "auto"}}]
_MODEL_ID = re.compile(r"(?m)^ +model_id: *[\"']?([\w.-]+/[\w.-]+)")
_FIRST_WITH_RECIPES = Version("0.33.0")
_LARGEST_MEGABYTES = 2
_MIXED = {"count": 3, "concurrency": 2, "prompt_tokens": [100, 2000], "output_tokens": 4}


class Recipes:
    """Those in one build's `recipes/`, which is empty before vLLM 0.33.0."""

    def __init__(self, sources: Path | None = None) -> None:
        self.paths = sorted(sources.glob("recipes/models/*/*.yaml")) if sources else []

    @cached_property
    def models(self) -> dict[str, Path]:
        """Each checkpoint that a recipe serves. Its own recipe outranks one that has it as a variant."""
        texts = {path: read_text(path, _LARGEST_MEGABYTES) for path in self.paths}
        variants = {model: path for path, text in texts.items() for model in _MODEL_ID.findall(text)}
        return variants | {f"{path.parent.name}/{path.stem}": path for path in self.paths}

    def read(self, path: Path) -> Recipe:
        return Recipe.parse(read_text(path, _LARGEST_MEGABYTES), str(path))

    def find(self, model: str) -> tuple[str, Recipe] | None:
        """The checkpoint's own name, and its recipe. A copy under another owner, or in a folder, counts."""
        for same in (str.lower, lambda name: Path(name).name.rpartition("--")[2].lower()):
            if found := next((name for name in self.models if same(name) == same(model)), None):
                return found, self.read(self.models[found])
        return None


def spec_of(build: str | None) -> BuildSpec:
    """An installed vLLM and an image come without their sources, so the pinned release stands for them."""
    spec = parse_spec(newest_release() if build == LATEST else build or PINNED_RELEASE)
    return Release(PINNED_RELEASE) if isinstance(spec, Current | Image) else spec


def has_recipes(spec: BuildSpec) -> bool:
    """False spares the download of a release's sources."""
    return not isinstance(spec, Release) or Version(spec.version) >= _FIRST_WITH_RECIPES


def recipes_of(build: str | None) -> Recipes:
    spec = spec_of(build)
    with Cache() as cache:
        recipes = Recipes(source_files(spec, cache) if has_recipes(spec) else None)
    if not recipes.paths:
        raise InputError(
            f"the build {spec} has no recipes, which came with vLLM {_FIRST_WITH_RECIPES}; save a later one "
            f"as a scenario with `vrepro import {PREFIX}ORG/NAME`"
        )
    return recipes


def _steps(tasks: list[str]) -> list[dict[str, Any]]:
    if "embedding" in tasks:
        probe = str(shipped_scenarios() / "probes/pooling.py")
        return [{"name": "pooling", "script": {"path": probe, "server": True}}]
    return [{"name": "mixed", "requests": _MIXED}]


def _needing_files(flags: dict[str, Any]) -> set[str]:
    """Recipes name chat templates in vLLM's repository, and plugins and adapters beside the checkpoint."""
    names = {name for name in flags if name.endswith("-parser-plugin") or name == "lora-modules"}
    if "reasoning-parser-plugin" in names:
        names.add("reasoning-parser")
    if "tool-parser-plugin" in names:
        names |= {"tool-call-parser", "enable-auto-tool-choice"}
    return names | ({"chat-template"} if str(flags.get("chat-template")).endswith(".jinja") else set())


def recipe_document(recipe: Recipe, gpu: str | None = None, chosen: Sequence[str] = ()) -> dict[str, Any]:
    server = recipe.server(gpu or next(iter(recipe.gpus), "an AMD GPU"), chosen)
    words = [recipe.model.model_id.partition("/")[2], *dict.fromkeys(chosen), server.gpu]
    described = on_a_cpu(server.keys) | {"describe": server.gpu}
    profiles: dict[str, Any] = {"mini": {"model": AUTO, **described}}
    if "embedding" not in recipe.meta.tasks:
        profiles["mini"]["steps"] = MINIATURE_STEPS
    if REMOTE_CODE in server.flags:  # A laptop runs a model's own code only where the user sets the flag.
        for name in DRY_PROFILES:
            profiles[name] = described | {"dry": {"compile": name != "dry"}, "flags": {REMOTE_CODE: None}}
    flags = {name: value for name, value in server.flags.items() if name not in _needing_files(server.flags)}
    about = f"vLLM's recipe for {server.model} on {server.gpu}."
    if left_out := [f"--{name}" for name in server.flags if name not in flags]:
        about += f" Without {', '.join(left_out)}, for want of files that no installed vLLM has."
    choices = f" It also offers {', '.join(f'+{one}' for one in server.choices)}." if server.choices else ""
    document = {
        "version": 1,
        "name": re.sub(r"[^a-z0-9.]+", "-", "-".join(words).lower())[-80:].strip("-."),
        "about": about + choices,
        "tags": [TAG],
        "model": server.model,
        "needs": server.keys.get("needs", {}) | {"accelerator": [server.gpu]},
        "env": server.env,
        "flags": flags,
        **{key: server.keys.get(key) for key in ("servers", "transfer")},
        "steps": _steps(recipe.meta.tasks),
        "profiles": profiles,
    }
    return sized({key: value for key, value in document.items() if value})


def named_recipe(name: str, build: str | None) -> dict[str, Any]:
    head, *chosen = name.removeprefix(PREFIX).split("+")
    model, at, gpu = head.partition("@")
    if at and (gpu := gpu.upper()) not in GPUS:
        raise InputError(f"{name[:200]}: there is no GPU '{gpu[:40]}'; {suggestion(gpu, GPUS)}")
    recipes = recipes_of(build)
    if not (found := recipes.find(model)) or found[0].lower() != model.lower():
        raise InputError(f"this build has no recipe for '{model[:200]}'; {suggestion(model, recipes.models)}")
    model, recipe = found
    # A variant's checkpoint stands for that variant. The recipe's own name leaves the choice to the GPU.
    if model != recipe.model.model_id and recipe.gpus:
        chosen[:0] = filter(None, [recipe.variant_of(model, gpu or recipe.gpus[0])])
    return recipe_document(recipe, gpu, chosen)


def amd_recipes(build: str | None) -> dict[str, ScenarioFile]:
    """By their names as scenarios. Nobody has chosen these models, so none runs its remote code."""
    recipes, files = recipes_of(build), {}
    for recipe in (recipe for recipe in map(recipes.read, recipes.paths) if recipe.is_for_amd):
        document, name = recipe_document(recipe), PREFIX + recipe.model.model_id
        document["flags"].pop(REMOTE_CODE, None)
        files[name] = parse_scenario(dump_yaml(document), name)
    return files


def find_scenario(name: str, build: str | None = None) -> ScenarioFile:
    """A file, a scenario's name, or a recipe of `build`."""
    if name.startswith(PREFIX):
        return parse_scenario(dump_yaml(named_recipe(name, build)), name)
    return load_scenario(name)
