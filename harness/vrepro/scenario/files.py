"""The files that a scenario names: finding them, and naming them anew on another machine."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vrepro.builds.cache import Cache
from vrepro.digests import digest
from vrepro.errors import InputError
from vrepro.paths import shipped_scenarios
from vrepro.scenario.companions import declared_data, imported_siblings, named_data
from vrepro.scenario.schema import AUTO, Scenario
from vrepro.syntax.yaml_text import Mapping
from vrepro.text import suggestion
from vrepro_backends.model_files import HEADERS, headers_in, is_small_file

MINIATURE_PREFIX = "mini/"
_INPUTS = "inputs"


def miniature_folder(model: str | None) -> Path | None:
    """The folder of a shipped miniature, such as `mini/glm`."""
    is_shipped = model and model.startswith(MINIATURE_PREFIX) and model != AUTO
    return shipped_scenarios() / str(model) if is_shipped else None


def miniature_names() -> list[str]:
    return sorted(MINIATURE_PREFIX + path.name for path in shipped_scenarios().glob("mini/*/"))


def config_folder(config: Any, document: Mapping) -> Path:
    """For an `hf_config` that is the config's own JSON. vLLM tells some models by their folder's name."""
    if not isinstance(config, str):
        place = document.places["hf_config"]
        raise InputError(f"{place}: 'hf_config' takes a config as JSON text; put single quotes around it")
    name = re.sub(r"[^\w.-]|^\.", "_", Path(str(document.get("model"))).name)[:80] or "model"
    return _cached(f"{name}/config.json", config).parent


def _cached(name: str, text: str) -> Path:
    def fill(folder: Path) -> None:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")

    with Cache() as cache:
        return cache.entry("models", f"config-{digest([name, text])}", fill) / name


def with_paths(scenario: Scenario, rename: Callable[[str], str]) -> Scenario:
    """The scenario with `rename` applied to each script, patch, data and config path."""
    document = scenario.to_document()
    for holder in [document, *document.get("history", {}).values()]:
        holder["patches"] = [rename(path) for path in holder.get("patches", [])]
    for step, written in zip(scenario.steps, document.get("steps", []), strict=True):
        for key in step.action.file_fields:
            if key in written[step.kind]:
                written[step.kind][key] = rename(written[step.kind][key])
    if document.get("hf_config", "").startswith((os.sep, ".", "~", f"{_INPUTS}/")):  # else a Hub name
        document["hf_config"] = rename(document["hf_config"])
    return Scenario.model_validate(document)


def _place_of(text: str, value: Any, place: str) -> str | None:
    if isinstance(value, Mapping):
        found = (_place_of(text, item, value.places[key]) for key, item in value.items())
    elif isinstance(value, list):
        found = (_place_of(text, item, place) for item in value)
    else:
        return place if value == text else None
    return next(filter(None, found), None)


def _has_weights(folder: Path, scenario: Scenario) -> bool:
    files = (file for suffix in ("safetensors", "bin", "pt", "gguf") for file in folder.glob(f"*.{suffix}"))
    return any(files) or "load-format" in scenario.flags


def located(scenario: Scenario, folder: Path, document: Mapping) -> Scenario:
    """The scenario with absolute paths, all of which exist."""

    def missing(text: str, what: str, neighbours: list[str]) -> InputError:
        fix = suggestion(text, neighbours[:50]) if neighbours else "paths are relative to the scenario's file"
        return InputError(f"{_place_of(text, document, document.place)}: there is no {what} '{text}'; {fix}")

    def absolute(text: str) -> str:
        path = folder / os.path.expanduser(text)  # noqa: PTH111 - Path.expanduser raises on `~typo`
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on an overlong name
            siblings = sorted(path.parent.glob("*.*")) if os.path.isdir(path.parent) else []  # noqa: PTH112
            raise missing(text, "file", [str(Path(text).parent / file.name) for file in siblings])
        return str(path.resolve())

    if scenario.hf_config and os.path.exists(folder / scenario.hf_config):  # noqa: PTH110
        scenario = scenario.model_copy(update={"hf_config": absolute(scenario.hf_config)})
    scenario = with_paths(scenario, absolute)
    model = scenario.model
    if not model:
        return scenario
    shipped, beside = miniature_folder(model), Path(os.path.realpath(folder / model))
    if os.path.exists(beside / "config.json") and beside != shipped:  # noqa: PTH110
        if beside.parent.name == "mini" and not _has_weights(beside, scenario):
            as_it_is = scenario.miniature.model_copy(update={"shrink": False})
            return scenario.model_copy(
                update={"model": AUTO, "hf_config": str(beside), "miniature": as_it_is}
            )
        return scenario.model_copy(update={"model": str(beside)})
    if shipped and model not in miniature_names():
        raise missing(model, "miniature", miniature_names())
    return scenario


def _files_of(name: str, scenario: Scenario, with_data: bool) -> list[Path]:
    path = Path(name)
    if path.is_dir() and name == scenario.hf_config:
        return [file for file in sorted(path.glob("*.*")) if is_small_file(file.name)]
    if path.is_dir() and path.suffix != ".py":
        return sorted(path.glob("*.jsonl"))
    if path.suffix != ".py":
        return [path]
    modules = imported_siblings(path)
    if not with_data:
        return modules
    scripts = [step.script for step in scenario.steps if step.script and step.script.path == name]
    named = named_data(path.parent, modules, [word for script in scripts for word in script.args])
    return [
        *modules,
        *named,
        *declared_data(path.parent, [one for script in scripts for one in script.files]),
    ]


def gather_inputs(scenario: Scenario, *, with_data: bool = True) -> tuple[Scenario, dict[str, Path]]:
    """The scenario with its paths under `inputs/`, and the files to put there to make it whole elsewhere.

    `with_data` takes in the files that scripts read.
    """
    folders: dict[Path, str] = {}
    files: dict[str, Path] = {}

    def take(name: str) -> str:
        path = Path(name)
        inside = folders.setdefault(path.parent, f"{_INPUTS}/{len(folders) + 1}")
        try:
            for file in _files_of(name, scenario, with_data):
                file.open("rb").close()
                files[os.path.normpath(f"{inside}/{file.relative_to(path.parent)}")] = file
        except OSError as error:
            fix = "the scenario needs it as a file that you may read"
            raise InputError(f"cannot read {error.filename}: {error.strerror}; {fix}") from error
        if scenario.dry and name == scenario.hf_config and (headers := headers_in(path)):
            files[f"{inside}/{path.name}/{HEADERS}"] = _cached(HEADERS, json.dumps(headers))
        return f"{inside}/{path.name}"

    return with_paths(scenario, take), files
