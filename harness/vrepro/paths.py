"""Where vrepro's own files are, in a checkout and in an installed wheel."""

import contextlib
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


def names_under(folder: Path) -> list[str]:
    """The relative paths of a folder's files in a fixed order, through links and without bytecode.

    As strings, since making a `Path` of each of vLLM's files takes longer than reading them.
    """
    found: list[str] = []

    def walk(prefix: str) -> None:
        entries = []
        with contextlib.suppress(OSError), os.scandir(folder / prefix) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            with contextlib.suppress(OSError):  # a link to itself
                if entry.is_file():
                    found.append(prefix + entry.name)
                elif entry.is_dir() and entry.name != "__pycache__" and not _loops(Path(entry)):
                    walk(f"{prefix}{entry.name}/")

    walk("")
    return found


def files_under(path: Path) -> list[Path]:
    """The files that `names_under` lists; or the one file."""
    return [path] if path.is_file() else [path / name for name in names_under(path)]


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
