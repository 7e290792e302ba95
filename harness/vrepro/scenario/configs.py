"""`--hf-config`: the config of one model, or a folder that holds one for each."""

import os
from pathlib import Path


def by_model(folder: Path) -> dict[str, Path]:
    if not os.path.isdir(folder) or (folder / "config.json").exists():  # noqa: PTH112 - never raises
        return {}
    return {path.name.replace("--", "/", 1).lower(): path for path in folder.glob("*--*/")}


def holds_several(given: str | Path) -> bool:
    """Whether it is a folder of `ORG--NAME` folders."""
    return bool(by_model(Path(given)))


def config_for(model: str | None, given: str | Path) -> str | None:
    """A path or a name on the Hub. None if `given` holds the configs of other models only."""
    if folders := by_model(Path(given)):
        found = folders.get((model or "").lower())
        return str(found.resolve()) if found else None
    return str(Path(given).resolve() if os.path.exists(given) else given)  # noqa: PTH110 - never raises
