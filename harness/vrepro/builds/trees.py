"""Python trees: a `vllm` package without its compiled code, and the metadata that makes it look installed."""

import re
import shutil
import tomllib
from collections.abc import Iterable
from pathlib import Path

BASE_DOCKERFILE = "docker/Dockerfile.rocm_base"
"""Pins torch, Triton and AITER."""
NATIVE_SOURCES = (
    "csrc",
    "cmake",
    "rust",
    "CMakeLists.txt",
    "pyproject.toml",
    "vllm/_custom_ops.py",
    "vllm/_cpu_ops.py",
)
BUILD_INPUTS = (
    *NATIVE_SOURCES,
    "setup.py",
    "requirements/common.txt",
    "requirements/rocm.txt",
    BASE_DOCKERFILE,
)
_COMPILED_FILES = re.compile(r"\.(so|so\.[\d.]+|pyc)$|^vllm/vllm-rs$|^vllm/third_party/.*\.(h|hpp|cuh|inl)$")


def _is_among(path: str, names: Iterable[str]) -> bool:
    return any(path == name or path.startswith(f"{name}/") for name in names)


def changes_native_code(path: str) -> bool:
    """Whether a change to this file of the repository calls for another compile."""
    return _is_among(path, NATIVE_SOURCES)


def needs_own_build(path: str) -> bool:
    """Whether a change to this file makes for another ROCm install: by a compile, or by its dependencies."""
    return _is_among(path, BUILD_INPUTS)


def is_python_side(path: str) -> bool:
    return not _COMPILED_FILES.search(path)


def copy_files(source: Path, files: Iterable[Path], destination: Path) -> None:
    for file in files:
        target = destination / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def write_metadata(tree: Path, version: str, commit: str | None, pyproject: str) -> None:
    """What building a wheel would have generated."""
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:3])
    commit_id = f"g{commit[:9]}" if commit else None
    (tree / "vllm" / "_version.py").write_text(
        f"__version__ = version = {version!r}\n"
        f"__version_tuple__ = version_tuple = {release!r}\n"
        f"__commit_id__ = commit_id = {commit_id!r}\n"
    )
    metadata = tree / f"vllm-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
    try:
        groups = tomllib.loads(pyproject).get("project", {}).get("entry-points", {})
    except tomllib.TOMLDecodeError:
        groups = {}  # they name optional plugins; a commit with a broken pyproject.toml still runs
    lines = []
    for group, entries in groups.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines) + "\n")
