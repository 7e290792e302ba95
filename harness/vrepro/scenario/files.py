"""The files that a scenario names: finding them, and naming them anew on another machine."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vrepro.errors import InputError
from vrepro.paths import shipped_scenarios
from vrepro.scenario.schema import Scenario
from vrepro.scenario.yaml_text import Mapping
from vrepro.text import suggestion

MINIATURE_PREFIX = "mini/"


def miniature_folder(model: str | None) -> Path | None:
    """The folder of a shipped miniature, such as `mini/glm`."""
    return shipped_scenarios() / model if model and model.startswith(MINIATURE_PREFIX) else None


def with_paths(scenario: Scenario, rename: Callable[[str], str]) -> Scenario:
    """The scenario with `rename` applied to each script, patch and data path."""
    document = scenario.to_document()
    for holder in [document, *document.get("history", {}).values()]:
        holder["patches"] = [rename(path) for path in holder.get("patches", [])]
    for step in document.get("steps", []):
        if "script" in step:
            step["script"]["path"] = rename(step["script"]["path"])
        if "data" in step.get("eval", {}):
            step["eval"]["data"] = rename(step["eval"]["data"])
    return Scenario.model_validate(document)


def _place_of(text: str, value: Any, place: str) -> str | None:
    if isinstance(value, Mapping):
        found = (_place_of(text, item, value.places[key]) for key, item in value.items())
    elif isinstance(value, list):
        found = (_place_of(text, item, place) for item in value)
    else:
        return place if value == text else None
    return next(filter(None, found), None)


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

    scenario = with_paths(scenario, absolute)
    model = scenario.model
    if not model:
        return scenario
    shipped, beside = miniature_folder(model), Path(os.path.realpath(folder / model))
    if os.path.exists(beside / "config.json") and beside != shipped:  # noqa: PTH110
        return scenario.model_copy(update={"model": str(beside)})
    if shipped:
        names = sorted(MINIATURE_PREFIX + path.name for path in shipped_scenarios().glob("mini/*/"))
        if model not in names:
            raise missing(model, "miniature", names)
    return scenario
