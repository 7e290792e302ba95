"""Chooses a version of each package with uv, and installs packages beside a build."""

import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from vrepro.builds.cache import Cache
from vrepro.builds.installed import Identity
from vrepro.builds.requirements import pins_in
from vrepro.digests import digest
from vrepro.process.tools import ToolError, uv

# Another copy of these would shadow the ones that the build's compiled code and our emulation rely on.
_NEVER_ADDED = ("vllm", "torch", "torchvision", "torchaudio", "triton")


class NoSolutionError(ToolError):
    """No versions meet the requirements; as opposed to an index that does not answer."""


def pinned(versions: Mapping[str, str]) -> list[str]:
    return [f"{name}=={version}" for name, version in versions.items()]


def resolve(
    requirements: Sequence[str],
    options: Sequence[str | Path],
    purpose: str,
    *,
    preferred: Mapping[str, str],
    overrides: Sequence[str] = (),
    excluded: Collection[str] = (),
) -> str:
    """A requirements file that pins all that is needed, each at its `preferred` version if that fits."""
    with tempfile.TemporaryDirectory() as name:
        contents = {"in": requirements, "out": pinned(preferred), "over": overrides, "not": excluded}
        files = {role: Path(name, f"{role}.txt") for role in contents}
        for role, lines in contents.items():
            files[role].write_text("\n".join(lines))
        # uv keeps the versions that it finds in its output file.
        command: list[str | Path] = [
            "pip",
            "compile",
            files["in"],
            "--output-file",
            files["out"],
            "--no-header",
        ]
        command += ["--no-annotate", "--overrides", files["over"], "--excludes", files["not"]]
        try:
            uv(*command, *options, purpose=purpose)
        except ToolError as error:
            if "No solution found" in error.output:
                raise NoSolutionError(purpose, error.output) from error
            raise
        return files["out"].read_text()


def added_packages(
    requirements: Sequence[str],
    build: Identity,
    tested: Mapping[str, str],
    cache: Cache,
    *,
    with_dependencies: bool = True,
) -> Path:
    """A folder for the path, with those of the packages and their dependencies that the build lacks."""
    names = ", ".join(requirements)
    python = ("--python", sys.executable, "--python-version", build.python)

    def install(folder: Path) -> None:
        cache.announce(f"installing {names}")
        purpose = f"install {names}; check each name and version"
        # A version with a local part, such as +rocm7, is not on the index.
        local = [name for name, version in build.packages.items() if "+" in version]
        lock = resolve(
            requirements,
            python if with_dependencies else (*python, "--no-deps"),
            purpose,
            preferred={**tested, **build.packages},
            excluded=[*_NEVER_ADDED, *local] if with_dependencies else _NEVER_ADDED,
        )
        present = set(pinned(build.packages))
        lines = [line for line in lock.splitlines() if line and not line.startswith("#")]
        if lacking := [line for line in lines if not present.intersection(pinned(pins_in(line)))]:
            uv("pip", "install", *python, "--no-deps", "--target", folder, *lacking, purpose=purpose)

    known = [build.python, *sorted(pinned(build.packages)), *pinned(tested)]
    key = digest([*requirements, str(with_dependencies), *known])
    return cache.entry("environments", f"added-{key}", install)
