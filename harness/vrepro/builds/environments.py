"""The virtual environments in which a build's Python files run where there is no AMD GPU.

A new one starts as hard links to the most similar one, so only the packages that differ take time and disk.
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version
from pydantic import BaseModel, ValidationError

from vrepro.builds.build import Build
from vrepro.builds.cache import Cache, writing
from vrepro.builds.requirements import Requirements, name_of, pins_in
from vrepro.builds.resolver import NoSolutionError, pinned, resolve
from vrepro.builds.sources import release_sources
from vrepro.builds.spec import PINNED_RELEASE
from vrepro.digests import digest
from vrepro.paths import cache_root
from vrepro.process.tools import uv

# These decide how a model's config, tokenizer and processor are read.
_TRANSFORMERS_AND_KIN = ("transformers", "tokenizers", "huggingface-hub", "safetensors", "mistral-common")
# These packages install anywhere, but make vLLM choose code that needs a real GPU.
_NEED_A_GPU = ("tilelang", "fastsafetensors", "mooncake-transfer-engine", "amdsmi")
_COME_WITH_TORCH = ("torch", "torchvision", "torchaudio", "triton")
_MANIFEST = "manifest.json"


class _Request(BaseModel):
    """What two builds must agree in to share an environment.

    A package that only one of them asks for would hide the other's import of something undeclared.
    """

    python: str
    packages: list[str]
    """Names and extras, without versions."""
    exact: dict[str, str]


class _Manifest(BaseModel):
    request: _Request
    versions: dict[str, str]
    """The version of each installed package."""
    left_out: list[str] = []
    """The requirements that could not be installed."""

    def meets(self, requirement: Requirement) -> bool:
        version = self.versions.get(name_of(requirement))
        if not version:
            return str(requirement) in self.left_out
        return requirement.specifier.contains(version, prereleases=True)


def pinned_requirements(cache: Cache) -> Requirements:
    requirements = Requirements.read(release_sources(PINNED_RELEASE, cache))
    assert requirements
    return requirements


def _with_usable_torch(requirements: Requirements, cache: Cache) -> Requirements:
    """The emulation is written against the pinned release's torch and Triton, so no build gets older ones."""
    both = (pinned_requirements(cache).torch, requirements.torch)
    return replace(requirements, torch=max(both, key=lambda pins: Version(pins.get("torch", "0"))))


def _installable(requirements: Sequence[Requirement]) -> list[Requirement]:
    return [
        one
        for one in requirements
        if not (one.url or name_of(one) in _COME_WITH_TORCH or name_of(one).startswith(_NEED_A_GPU))
    ]


def _existing() -> Iterator[tuple[str, _Manifest]]:
    for path in sorted(cache_root().glob(f"environments/vllm-{'?' * 16}/{_MANIFEST}")):
        with contextlib.suppress(FileNotFoundError, ValidationError):  # Evicted, or of another vrepro.
            yield path.parent.name, _Manifest.model_validate_json(path.read_bytes())


def _resolve(requirements: Requirements, options: Sequence[str | Path]) -> str:
    """A package of ROCm's that has no wheel for this machine, or no version that fits, is left out."""
    common, rocm = _installable(requirements.common), _installable(requirements.rocm)

    def with_only(added: Sequence[Requirement]) -> str:
        torch = pinned(dict(requirements.torch))
        return resolve(
            [*map(str, [*common, *added]), *torch],
            [*options, *(f"--only-binary={name_of(one)}" for one in added)],
            "install the packages in this build's requirements/common.txt",
            preferred=requirements.tested,
            overrides=torch,
        )

    try:
        return with_only(rocm)
    except NoSolutionError as error:
        suspects = [one for one in rocm if name_of(one) in error.output] or rocm
    kept = [one for one in rocm if one not in suspects]
    try:
        lock = with_only(kept)
    except NoSolutionError:
        suspects, kept, lock = rocm, [], with_only([])
    for one in suspects:
        with contextlib.suppress(NoSolutionError):
            lock, kept = with_only([*kept, one]), [*kept, one]
    return lock


def _start_from_nearest(folder: Path, manifest: _Manifest, cache: Cache) -> bool:
    def likeness(other: _Manifest) -> tuple[bool, int]:
        has_same_torch = other.versions.get("torch") == manifest.versions.get("torch")
        return has_same_torch, len(other.versions.items() & manifest.versions.items())

    others = [pair for pair in _existing() if pair[1].request.python == manifest.request.python]
    for name, _ in sorted(others, key=lambda pair: likeness(pair[1]), reverse=True):
        if nearest := cache.existing("environments", name):
            # uv replaces files and never edits one, so the other environment stays as it is.
            ignore = shutil.ignore_patterns(".lock")
            shutil.copytree(nearest, folder, True, ignore, copy_function=os.link, dirs_exist_ok=True)
            (folder / _MANIFEST).unlink()
            return True
    return False


def _install(folder: Path, requirements: Requirements, request: _Request, cache: Cache) -> None:
    cache.announce("installing this build's dependencies")
    # uv's own cache would keep the files of an environment that ours has evicted.
    downloads, lock = folder / "downloads", folder / "downloads" / "lock.txt"
    pins = _resolve(requirements, ("--cache-dir", downloads, "--python", sys.executable))
    versions, purpose = pins_in(pins), "install this build's dependencies"
    left_out = [str(one) for one in requirements.rocm if name_of(one) not in versions]
    manifest = _Manifest(request=request, versions=versions, left_out=left_out)
    if not _start_from_nearest(folder, manifest, cache):
        cache.announce("installing torch and vLLM's other dependencies (7 GB, once)")
        uv("venv", "--relocatable", "--allow-existing", "--python", sys.executable, folder, purpose=purpose)
    lock.write_text(pins)
    uv("pip", "sync", "--cache-dir", downloads, "--python", folder, lock, purpose=purpose)
    shutil.rmtree(downloads)
    (folder / _MANIFEST).write_text(manifest.model_dump_json())


def environment_for(requirements: Requirements, cache: Cache) -> Path:
    """The Python of an environment that meets the requirements, and holds no vLLM."""
    requirements = _with_usable_torch(requirements, cache)
    asked = _installable([*requirements.common, *requirements.rocm])
    kin = {name: version for name, version in requirements.tested.items() if name in _TRANSFORMERS_AND_KIN}
    request = _Request(
        python=f"{sys.version} {sys.base_prefix}",
        packages=sorted({f"{name_of(one)}{sorted(one.extras)}" for one in asked}),
        exact={**kin, **requirements.torch},
    )
    own = f"vllm-{digest([request.model_dump_json(), *map(str, asked)])}"

    def shared() -> Path | None:
        for name, manifest in _existing():
            is_met = name == own or (manifest.request == request and all(map(manifest.meets, asked)))
            if is_met and (folder := cache.existing("environments", name)):
                return folder
        return None

    if not (folder := shared()):
        # One install at a time, so that the second can link to the files of the first.
        with writing(cache_root() / "environments" / "vllm"):
            folder = shared() or cache.entry(
                "environments", own, lambda empty: _install(empty, requirements, request, cache)
            )
    return folder / "bin" / "python"


def pinned_python(cache: Cache) -> Path:
    return environment_for(pinned_requirements(cache), cache)


def reference_python(build: Build, cache: Cache) -> Path:
    """For making miniatures and checking them: an old build's transformers lacks the newer models."""
    if build.compiled or not build.requirements:
        return build.python
    own, ours = (one.get("transformers", "0") for one in (build.tested, pinned_requirements(cache).tested))
    return build.python if Version(own) >= Version(ours) else pinned_python(cache)
