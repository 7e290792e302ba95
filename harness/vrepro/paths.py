"""Where vrepro's own files are, in a checkout and in an installed wheel."""

import os
from collections.abc import Mapping
from pathlib import Path

import platformdirs

import vrepro_backends

HARNESS_PACKAGE = Path(__file__).resolve().parent
BACKENDS_PACKAGE = Path(vrepro_backends.__file__).resolve().parent


def shipped_scenarios() -> Path:
    in_wheel = HARNESS_PACKAGE / "shipped"
    return in_wheel if in_wheel.is_dir() else HARNESS_PACKAGE.parents[1] / "scenarios"


def shipped_models() -> Path:
    """Recipes for large models. A sweep takes them only when asked: a real run downloads weights."""
    return shipped_scenarios() / "models"


def cache_root() -> Path:
    return Path(os.environ.get("VREPRO_CACHE") or platformdirs.user_cache_dir("vrepro")).resolve()


def _loops(folder: Path) -> bool:
    """Whether it is a link to a folder that it lies in."""
    return folder.is_symlink() and any(
        parent.resolve().is_relative_to(folder.resolve()) for parent in folder.parents
    )


def files_under(path: Path) -> list[Path]:
    """The files of a folder in a fixed order, through links and without bytecode; or the one file."""
    if path.is_file():
        return [path]
    found = []
    for name, folders, files in os.walk(path, followlinks=True):
        here = Path(name)
        folders[:] = [one for one in folders if one != "__pycache__" and not _loops(here / one)]
        found += [here / one for one in files if (here / one).is_file()]
    return sorted(found)


def model_cache(env: Mapping[str, str]) -> Path:
    """Hugging Face's folder."""
    return Path(
        env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"
    )


def shipped_paths() -> dict[str, Path]:
    paths = [*sorted(shipped_scenarios().glob("*.yaml")), *sorted(shipped_models().glob("*.yaml"))]
    return {path.stem: path for path in paths}


def known_paths() -> dict[str, Path]:
    """Scenarios by name: the shipped ones, and the user's own in ./scenarios."""
    return shipped_paths() | {path.stem: path for path in sorted(Path("scenarios").glob("*.y*ml"))}
