"""What a gate can run: a model as a recipe serves it, in one profile, with some settings changed."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from vrepro.digests import digest
from vrepro.errors import InputError
from vrepro.importer.recipe_scenarios import (
    MINIATURE_STEPS,
    PREFIX,
    REMOTE_CODE,
    Recipes,
    recipe_document,
)
from vrepro.paths import shipped_models, shipped_scenarios
from vrepro.scenario import ScenarioFile, dump_yaml, load_scenario, parse_scenario
from vrepro.scenario.configs import by_model, config_for
from vrepro.scenario.load import FULL
from vrepro.scenario.schema import AUTO
from vrepro.syntax.flags import as_mapping, world_size
from vrepro_backends.gpus import DEFAULT_GPU, GPUS, GPUS_IN_NODE
from vrepro_backends.miniature.config import Config, first_of, towers

DRY, COMPILE, MINI = "dry", "dry-compile", "mini"
NAME_PREFIX = "gate-"
RECIPE, SHIPPED, GIVEN, MINIATURE = range(4)
"""Where a model is from. Of two that fit alike, the lower is taken."""
_AITER = {"VLLM_ROCM_USE_AITER": "1"}
_MORE_WORK = "5%"  # A fix often adds one launch to each layer.
_SPREADS_OVER_RANKS = ("enable-expert-parallel", "data-parallel-size", "decode-context-parallel-size")
# The second prompt finds the first one's prefix in the cache, while others decode.
_TRAFFIC: list[dict[str, Any]] = [
    {"name": "short", "requests": {"prompt_tokens": 20, "output_tokens": 2}},
    {
        "name": "mixed",
        "requests": {
            "count": 3,
            "concurrency": 2,
            "prompt_tokens": [600, 2500],
            "shared_prefix_tokens": 512,
            "output_tokens": 4,
        },
    },
]
_IMAGE = {"name": "image", "requests": {"images": 1, "output_tokens": 2}}
WITH_IMAGE = "steps.image"
"""A setting of the gate's own, which adds a request with an image."""
IMPORT = "steps.import"
"""Another, with which the set-up only imports one file."""


@dataclass(frozen=True)
class Setup:
    model: str
    """The key of a `Model`."""
    profile: str
    settings: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        plain = re.sub(r"[^a-z0-9.]+", "-", self.model.rpartition("/")[2].lower())[:50].strip("-.")
        return f"{NAME_PREFIX}{plain}-{digest([self.model, self.profile, *self.settings])[:5]}"

    @property
    def imported(self) -> str | None:
        return next((one.partition("=")[2] for one in self.settings if one.startswith(IMPORT)), None)

    def __str__(self) -> str:
        if self.imported:
            return f"an import of {self.imported}"
        return ", ".join([self.model, self.profile, *self.settings])


@dataclass
class Model:
    key: str
    document: dict[str, Any]
    """A scenario, without the gate's steps and profiles."""
    rank: int
    config: Config = field(default_factory=dict)
    """Empty until it has been fetched."""

    @property
    def is_miniature(self) -> bool:
        return self.rank == MINIATURE

    @property
    def name(self) -> str:
        return str(self.document["model"])

    def scenario(self, setup: Setup) -> tuple[ScenarioFile, list[str]]:
        """And the settings to resolve it with."""
        flags = {name: value for name, value in self.document.get("flags", {}).items() if name != REMOTE_CODE}
        if "/" in str(as_mapping(flags.get("speculative-config")).get("model")):
            del flags["speculative-config"]  # It would need one more config.
        is_spread = any(name in f"{flags} {setup.settings}" for name in _SPREADS_OVER_RANKS)
        gpu = next(iter(self.document.get("needs", {}).get("accelerator", ())), DEFAULT_GPU)
        mini: dict[str, Any] = {"needs": {"gpus": 0}, "describe": gpu, "steps": MINIATURE_STEPS}
        if not self.is_miniature:
            mini |= {"model": AUTO, "miniature": {"max_ranks": 2 if is_spread else 1}}
            # Larger graphs take most of a miniature's boot, and the dry run has them.
            mini["flags"] = {"max-num-seqs": 64}
        document = self.document | {"name": setup.name, "about": str(setup), "flags": flags}
        document["gates"] = {"work": _MORE_WORK}
        document["steps"] = [*_TRAFFIC, *([_IMAGE] if f"{WITH_IMAGE}=true" in setup.settings else [])]
        if setup.imported:
            script = {"path": str(shipped_scenarios() / "gate/import_module.py"), "args": [setup.imported]}
            document["steps"] = mini["steps"] = [{"name": "import", "script": script}]
        document["profiles"] = {MINI: mini}
        if setup.profile == FULL:
            named = [gpu for gpu in GPUS if f"describe={gpu}" in setup.settings]
            document["needs"] = self.document["needs"] | {"accelerator": named or list(GPUS)}
        settings = [setting for setting in setup.settings if not setting.startswith((WITH_IMAGE, IMPORT))]
        return parse_scenario(dump_yaml(document), self.key), settings

    @property
    def takes_images(self) -> bool:
        return "vision_config" in towers(self.config)


def _config_in(path: str | Path | None) -> Config:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if path and isinstance(config := json.loads(_config_file(Path(path)).read_bytes()), dict):
            return config
    return {}


def _config_file(path: Path) -> Path:
    return path / "config.json" if path.is_dir() else path


def _from_recipes(recipes: Recipes, given: dict[str, Path]) -> Iterator[dict[str, Any]]:
    """Each recipe for AMD, and each of its other checkpoints whose config was given."""
    for path in recipes.paths:
        with contextlib.suppress(InputError):  # One that we cannot read must not stop the others.
            if (recipe := recipes.read(path)).is_for_amd and "embedding" not in recipe.meta.tasks:
                yield recipe_document(recipe)
                names = (
                    name for name, own in recipes.models.items() if own == path and name.lower() in given
                )
                for variant in filter(None, (recipe.variant_of(name, recipe.gpus[0]) for name in names)):
                    yield recipe_document(recipe, None, [variant])


def _plain(name: str, config: Config, source: str) -> dict[str, Any]:
    """For a model with no recipe."""
    heads = first_of(config, "num_attention_heads")
    flags = {"tensor-parallel-size": next(size for size in (GPUS_IN_NODE, 4, 2, 1) if heads % size == 0)}
    needs = {"gpus": world_size(flags)}
    return {"model": name, "hf_config": source, "needs": needs, "env": _AITER, "flags": flags}


def models_of(recipes: Recipes, hf_config: str | Path | None) -> dict[str, Model]:
    """By key: the build's recipes, ours, the other models of `hf_config`, and the shipped miniatures."""
    given = by_model(Path(hf_config)) if hf_config else {}
    documents = [(f"{PREFIX}{one['model']}", one, RECIPE) for one in _from_recipes(recipes, given)]
    for path in sorted(shipped_models().glob("*.yaml")):
        documents.append((path.stem, load_scenario(str(path)).resolve().to_document(), SHIPPED))
    models: dict[str, Model] = {}
    for key, document, rank in documents:
        folder = given.get(document["model"].lower())
        document |= {"hf_config": str(folder.resolve())} if folder else {}
        models.setdefault(key, Model(key, document, rank, _config_in(folder)))
    served = {model.name.lower() for model in models.values()}
    others = [path for name, path in sorted(given.items()) if name not in served]
    for source in others if given or not hf_config else [Path(config_for(None, hf_config) or "")]:
        name = (source.parent if source.is_file() else source).name.replace("--", "/", 1)
        config, where = _config_in(source), str(source.resolve() if source.exists() else source)
        models[name] = Model(name, _plain(name if config else where, config, where), GIVEN, config)
    for folder in sorted((shipped_scenarios() / "mini").glob("*/")):
        document = {"model": (name := f"mini/{folder.name}"), "env": _AITER, "flags": {"max-model-len": 4096}}
        models[name] = Model(name, document, MINIATURE, _config_in(folder))
    return models


def fetch_config(name: str) -> Config:
    """From the Hub; empty if it gives none."""
    from huggingface_hub import errors, hf_hub_download

    with contextlib.suppress(
        OSError, ValueError, errors.HfHubHTTPError, errors.EntryNotFoundError, httpx.HTTPError
    ):
        return _config_in(hf_hub_download(name, "config.json"))
    return {}
