"""Python trees: a `vllm` package without its compiled code, and the metadata that makes it look installed."""

import re
import shutil
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path

BASE_DOCKERFILE = "docker/Dockerfile.rocm_base"
"""Pins torch, Triton and AITER."""
IMAGE_DOCKERFILE = "docker/Dockerfile.rocm"
LOCK_FILES = tuple(f"requirements/{name}.txt" for name in ("test/rocm", "rocm-test", "test/cuda", "test"))
"""The versions that vLLM's CI tests with, under their old and new names. The first whole one counts."""
ENVIRONMENT_INPUTS = (
    *(f"requirements/{name}.txt" for name in ("common", "rocm", "cuda")),
    *LOCK_FILES,
    IMAGE_DOCKERFILE,
)
"""They decide which packages a build gets."""
NATIVE_SOURCES = ("csrc", "cmake", "rust", "CMakeLists.txt", "pyproject.toml")
BUILD_INPUTS = (
    *NATIVE_SOURCES,
    "setup.py",
    "requirements/common.txt",
    "requirements/rocm.txt",
    BASE_DOCKERFILE,
)
_ONLY_FOR_CPUS = ("csrc/cpu", "cmake/cpu_extension.cmake")
_COMPILED_FILES = re.compile(r"\.(so|so\.[\d.]+|pyc)$|^vllm/vllm-rs$|^vllm/third_party/.*\.(h|hpp|cuh|inl)$")


def _is_among(path: str, names: Iterable[str]) -> bool:
    return any(path == name or path.startswith(f"{name}/") for name in names)


def changes_native_code(path: str) -> bool:
    """Whether a change to this file of the repository calls for another compile."""
    return _is_among(path, NATIVE_SOURCES)


def uses_rust(settings: Mapping[str, str]) -> bool:
    return any(
        name.startswith("VLLM_USE_RUST") and value not in ("", "0") for name, value in settings.items()
    )


def is_unused(path: str, *, with_rust: bool) -> bool:
    """Whether code compiled from this file or folder never runs on an AMD GPU."""
    return _is_among(path, _ONLY_FOR_CPUS if with_rust else (*_ONLY_FOR_CPUS, "rust"))


def needs_own_build(path: str, *, with_rust: bool = False) -> bool:
    """Whether a change to this file makes for another ROCm install: by a compile, or by its dependencies."""
    return _is_among(path, BUILD_INPUTS) and not is_unused(path, with_rust=with_rust)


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
