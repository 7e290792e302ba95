"""Miniature models: served from the cache, and generated there if they have no weights."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vrepro.builds import Build
from vrepro.builds.cache import Cache
from vrepro.builds.environments import reference_python
from vrepro.builds.trees import copy_files
from vrepro.digests import digest, digest_files
from vrepro.errors import EmulationError, UntestableError
from vrepro.gpus import Gpus
from vrepro.node.health.hardware import GpuAllocation
from vrepro.node.models.hub import patiently
from vrepro.node.server.launch import inherited_env, plan_launch
from vrepro.paths import BACKENDS_PACKAGE, files_under, model_cache
from vrepro.process.scratch import scratch_folder
from vrepro.process.tools import ToolError, run_tool
from vrepro.scenario.files import miniature_folder
from vrepro.scenario.miniature import derivation_options, fitted, generator_options, misfits
from vrepro.scenario.schema import AUTO, Scenario
from vrepro_backends.miniature.config import MANIFEST, MODELOPT_FILE, WEIGHTS_FILE, Config, overridden, towers

_CONFIG = "config.json"
_DERIVED_ON = "MI355X"
_FIX = "give a folder that holds its config.json with --hf-config"


@dataclass(frozen=True)
class ServedModel:
    path: str
    """What to hand to `vllm serve`."""
    scenario: Scenario
    """With the flags that fit the model."""
    deviations: Sequence[str] = ()
    weights: str | None = None
    """A digest of a miniature's config and weights."""


def _run_generator(name: str, command: Sequence[str | Path], env: dict[str, str], folder: Path) -> None:
    try:
        run_tool(command, f"generate {name}", env=env, cwd=folder)
    except ToolError as error:
        reason = (error.output.strip() or str(error)).splitlines()[-1]
        raise EmulationError(
            f"cannot make a miniature of {name}: {reason}\n{error.output[-2000:]}"
        ) from error


def _generate(name: str, files: dict[str, bytes], options: Sequence[str], build: Build, cache: Cache) -> Path:
    def make(folder: Path) -> None:
        cache.announce(f"generating {name}")
        for file, data in files.items():
            (folder / file).write_bytes(data)
        link = folder / "path" / BACKENDS_PACKAGE.name
        link.parent.mkdir()
        link.symlink_to(BACKENDS_PACKAGE)
        command: list[str | Path] = [
            reference_python(build, cache),
            "-m",
            "vrepro_backends.miniature",
            folder,
            folder,
            *options,
        ]
        path = os.pathsep.join(map(str, [link.parent, *build.added]))
        _run_generator(name, command, inherited_env() | {"PYTHONPATH": path}, folder)
        link.unlink()
        link.parent.rmdir()

    code = [*files_under(BACKENDS_PACKAGE / "miniature"), BACKENDS_PACKAGE / "ops" / "quantization.py"]
    content = digest([digest_files(BACKENDS_PACKAGE, code), *files, *files.values(), *options])
    # vLLM tells some models by their name, so the folder keeps it.
    return cache.entry("models", f"{Path(name).name[:80].lstrip('.')}-{content}", make)


def _with_derived_tensors(name: str, source: Path, scenario: Scenario, build: Build, cache: Cache) -> Path:
    """What transformers does not define comes from the build's own modules, so each build has its own."""
    options = derivation_options(scenario)
    if (source / WEIGHTS_FILE).exists() and not options:
        return source

    def make(folder: Path) -> None:
        cache.announce(f"deriving the tensors of {name} from vLLM's modules")
        copy_files(source, files_under(source), folder)
        # No knob of the scenario may change the checkpoint. Only a plugin's path bears on the model.
        env = {key: value for key, value in scenario.env.items() if key == "PYTHONPATH"}
        plain = scenario.model_copy(update={"env": env, "backend": "upstream"})
        with scratch_folder() as scratch:
            launch = plan_launch(plain, build, GpuAllocation(Gpus(), described=_DERIVED_ON), cache, scratch)
            command: list[str | Path] = [
                build.python,
                "-m",
                "vrepro_backends.miniature.derive",
                folder,
                *options,
            ]
            _run_generator(name, command, launch.env, folder)

    code = digest_files(BACKENDS_PACKAGE, files_under(BACKENDS_PACKAGE))
    content = digest([source.name, build.id, code, scenario.env.get("PYTHONPATH", ""), *options])
    folder = cache.entry("models", f"{source.name.rpartition('-')[0]}-{content}", make)
    # A described GPU's worker goes on to the loader, since the build may fail the real model before that.
    if (reason := _read(folder / MANIFEST).get("underived")) and (
        scenario.needs.gpus or not scenario.describe
    ):
        raise EmulationError(f"cannot make a miniature of {name}: {reason}")
    return folder


def model_path(model: str, build: Build, cache: Cache) -> str:
    """The folder of a shipped miniature with its weights, and any other model as it is."""
    source = miniature_folder(model)
    if not source:
        return model
    if not any(source.glob("*.safetensors")):
        return str(_generate(model, {_CONFIG: (source / _CONFIG).read_bytes()}, [], build, cache))
    key = f"{source.name}-{digest_files(source, files_under(source))}"
    return str(cache.entry("models", key, lambda folder: copy_files(source, files_under(source), folder)))


def _download(name: str, revision: str | None, env: dict[str, str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = patiently(
            partial(
                snapshot_download,
                name,
                revision=revision,
                allow_patterns=[_CONFIG, MODELOPT_FILE],
                cache_dir=env.get("HF_HUB_CACHE") or model_cache(env) / "hub",
                token=env.get("HF_TOKEN"),
                endpoint=env.get("HF_ENDPOINT"),
                local_files_only=env.get("HF_HUB_OFFLINE", "0") not in ("", "0"),
            )
        )
    except errors.GatedRepoError:
        raise UntestableError(f"{name} is gated; accept its terms and set HF_TOKEN, or {_FIX}") from None
    except errors.HFValidationError:
        raise UntestableError(f"the model {name} is not on this machine; {_FIX}") from None
    except (OSError, errors.HfHubHTTPError) as error:
        raise UntestableError(f"cannot get the config of {name} from the Hub; {_FIX}\n{error}") from None
    return Path(folder)


def _real_files(scenario: Scenario) -> tuple[str, dict[str, bytes]]:
    """The real model's name, and its config files."""
    if not (name := scenario.hf_config):
        raise UntestableError(f"{AUTO} needs a model to shrink; name it under 'hf_config', or {_FIX}")
    if (found := miniature_folder(name) or Path(name)).is_file():
        return found.parent.name, {_CONFIG: found.read_bytes()}
    if not found.is_dir():
        revision = scenario.flags.get("revision")
        found = _download(name, str(revision) if revision else None, inherited_env() | scenario.env)
    if not (found / _CONFIG).is_file():
        raise UntestableError(f"{name} has no config.json; {_FIX}")
    return name, {
        file: (found / file).read_bytes() for file in (_CONFIG, MODELOPT_FILE) if (found / file).is_file()
    }


def _read(path: Path) -> Config:
    return json.loads(path.read_bytes())


def _refuse_misfits(scenario: Scenario, config: Config, real: Config | None, *, counts_bytes: bool) -> None:
    """What the real model would refuse too is left for vLLM to refuse."""
    excused = misfits(scenario, real, counts_bytes=False) if real else {}
    for key, what in misfits(scenario, config, counts_bytes=counts_bytes).items():
        if key not in excused:
            fix = "--profile dry takes the real model" if real else "use mini/auto, or change the profile"
            raise EmulationError(f"the miniature {what}, unlike the model that it stands for; {fix}")


def _weights_digest(folder: Path) -> str:
    return digest_files(folder, [folder / _CONFIG, *sorted(folder.glob("*.safetensors"))])


def _auto(asked: Scenario, build: Build, cache: Cache) -> ServedModel:
    scenario, notes = fitted(asked)
    name, files = _real_files(asked)
    folder = _generate(name, files, generator_options(scenario), build, cache)
    config = _read(folder / _CONFIG)
    if towers(config):
        scenario = scenario.model_copy(update={"flags": scenario.flags | {"language-model-only": True}})
    if scenario.miniature.shrink:
        real = overridden(json.loads(files[_CONFIG]), scenario.miniature.overrides)
        text_only = {key: config[key] for key in config if key not in towers(config)}
        _refuse_misfits(scenario, text_only, real, counts_bytes=True)
    folder = _with_derived_tensors(name, folder, scenario, build, cache)
    made = f"The model was a miniature of {name}, with random weights and a tokenizer of one token a byte."
    notes = [made, *_read(folder / MANIFEST)["leaves_out"], *notes]
    return ServedModel(str(folder), scenario, notes, _weights_digest(folder))


def served_model(scenario: Scenario, build: Build, cache: Cache, *, stands_in: bool) -> ServedModel:
    """`stands_in` says that the scenario's top level names another model."""
    if scenario.model == AUTO and not scenario.dry:
        return _auto(scenario, build, cache)
    if not (source := miniature_folder(scenario.model)):
        return ServedModel(scenario.model or "", scenario)
    if stands_in:
        _refuse_misfits(
            scenario, _read(source / _CONFIG), None, counts_bytes=not (source / "tokenizer.json").exists()
        )
    path = model_path(scenario.model or "", build, cache)
    return ServedModel(path, scenario, weights=_weights_digest(Path(path)))
