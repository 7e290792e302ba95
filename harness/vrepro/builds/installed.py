"""The vLLM that is installed on the node, and laying other Python code over its compiled code."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from vrepro.builds.cache import Cache
from vrepro.builds.trees import copy_files, is_python_side
from vrepro.digests import digest
from vrepro.paths import files_under
from vrepro.process.tools import run_tool


@dataclass(frozen=True)
class Identity:
    """What a Python would import; see identify.py."""

    package: Path | None
    metadata: Path | None
    version: str | None
    commit: str | None
    python: str
    torch: str | None
    triton: str | None
    transformers: str | None
    rocm: str | None
    aiter: str | None
    prebuilt_aiter: tuple[Path, ...] = ()
    prebuilt_flydsl: Path | None = None
    timeouts: tuple[str, ...] = ()
    """The settings by which this vLLM limits how long a collective may wait."""
    packages: dict[str, str] = field(default_factory=dict)
    """The version of each."""
    absent: tuple[str, ...] = ()
    """The requested modules that this Python cannot find."""


def identify(python: Path, env: Mapping[str, str] | None = None, modules: Iterable[str] = ()) -> Identity:
    source = Path(__file__).with_name("identify.py").read_text()
    output = run_tool([python, "-c", source, *modules], f"run {python}", cwd=Path("/"), env=env)
    return TypeAdapter(Identity).validate_json(output.splitlines()[-1])


def _pythons() -> Iterator[Path]:
    """The Pythons that may hold vLLM. vrepro often runs in another environment than vLLM does."""
    yield Path(sys.executable)
    if script := shutil.which("vllm"):
        yield Path(script).resolve().with_name("python3")
        with Path(script).open("rb") as file:
            yield Path(os.fsdecode(file.readline(300).removeprefix(b"#!").strip()))
    if on_path := shutil.which("python3"):
        yield Path(on_path)


def find_installed() -> tuple[Path, Identity] | None:
    for python in dict.fromkeys(_pythons()):
        if python.name.startswith("python") and python.is_file() and (identity := identify(python)).package:
            return python, identity
    return None


def installed_id(identity: Identity) -> str:
    """Changes when someone edits the install, as people do while debugging."""
    assert identity.package
    stats = ((file, file.stat()) for file in files_under(identity.package))
    return "installed-" + digest(f"{file} {stat.st_size} {stat.st_mtime_ns}" for file, stat in stats)


def installed_tree(identity: Identity, cache: Cache) -> Path:
    def copy(folder: Path) -> None:
        assert identity.package
        site = identity.package.parent
        files = [
            file for file in files_under(identity.package) if is_python_side(str(file.relative_to(site)))
        ]
        copy_files(site, files, folder)
        if identity.metadata:
            shutil.copytree(identity.metadata, folder / identity.metadata.name)

    return cache.entry("trees", installed_id(identity), copy)


def over_compiled_code(tree: Path, identity: Identity, cache: Cache) -> Path:
    """A copy of `tree` with links to what the install's build generated."""

    def link(folder: Path) -> None:
        assert identity.package
        copy_files(tree, files_under(tree), folder)
        for file in files_under(identity.package):
            name = file.relative_to(identity.package.parent)
            generated = not is_python_side(str(name)) or name.parts[1] in ("third_party", "vllm_flash_attn")
            if generated and not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).symlink_to(file)

    return cache.entry("trees", f"{tree.name}-over-{installed_id(identity)}", link)
