"""Finds the compiled code for a source on a real AMD GPU. It is always built from the same native sources."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from vrepro.builds.borrowing import content_at, lenders
from vrepro.builds.cache import Cache
from vrepro.builds.compile import architectures, compile_commit, has_compiler
from vrepro.builds.installed import Identity, identify
from vrepro.builds.patches import Patch
from vrepro.builds.repositories import Source, find_commit
from vrepro.builds.trees import BUILD_INPUTS, NATIVE_SOURCES, is_unused, uses_rust
from vrepro.builds.wheels import (
    INDEX_VARIABLE,
    VARIANT_VARIABLE,
    UnreadableIndexError,
    find_wheel,
    index_of,
    install_wheel,
)
from vrepro.digests import digest
from vrepro.errors import UntestableError
from vrepro.process.tools import git
from vrepro.redaction import redact

IMAGE = "vllm/vllm-openai-rocm"
_ORIGIN_FILE = "origin"

Installed = tuple[Path, Identity]


@dataclass(frozen=True)
class Native:
    python: Path
    identity: Identity
    """The install that holds the compiled code."""
    origin: str
    """Completes "the compiled code is that of ..."."""
    is_own: bool = True
    """False when it was built at another commit, from the same native sources."""


class NoRocmBuildError(UntestableError):
    """No install, wheel or compiler gives the compiled code. An image still may."""


class _NoWheelError(Exception):
    """Its text says why there is none."""


def _from_wheel(
    key: str, names: Callable[[], Sequence[str]], settings: Mapping[str, str], cache: Cache
) -> tuple[Path, str]:
    """The Python of an environment with the first of `names` that has a wheel, and that name."""
    if not (index := index_of(settings)):
        raise _NoWheelError(f"{INDEX_VARIABLE} is empty, so no ROCm wheel was looked for")

    def install(folder: Path) -> None:
        for name in names():
            if wheel := find_wheel(name, settings):
                cache.announce(f"installing the ROCm wheel of {name[:9]}")
                install_wheel(wheel, folder, sys.executable)
                (folder / _ORIGIN_FILE).write_text(name)
                return
        raise _NoWheelError(f"{redact(index)} has no wheel for it")

    source = digest([index, settings.get(VARIANT_VARIABLE, "")])
    try:
        folder = cache.entry("environments", f"rocm-{key}-{source}", install)
    except UnreadableIndexError as error:
        if INDEX_VARIABLE in settings:
            raise
        raise _NoWheelError(str(error)) from error  # A node with no network can still compile.
    return folder / "bin" / "python", (folder / _ORIGIN_FILE).read_text()


def native_of_release(
    version: str, installed: Installed | None, settings: Mapping[str, str], cache: Cache
) -> Native:
    if installed and installed[1].rocm and Version(installed[1].version or "0").public == version:
        return Native(*installed, "the installed vLLM")
    try:
        python, _ = _from_wheel(version, lambda: [version], settings, cache)
    except _NoWheelError as why:
        raise NoRocmBuildError(
            f"the package index has only a CUDA build of {version}, and {why}; "
            f"install its ROCm wheel, or Docker or Podman for the image {IMAGE}:v{version}"
        ) from None
    return Native(python, identify(python), f"the ROCm wheel of {version}")


def _why_not_installed(
    repository: Path, commit: str, identity: Identity, paths: Sequence[str], settings: Mapping[str, str]
) -> str | None:
    """vLLM does not check this on ROCm, and would run one commit's Python on another's kernels."""
    if not (identity.commit and find_commit(repository, identity.commit)):
        return f"the installed vLLM's commit ({identity.commit or 'unknown'}) is not in this repository"
    changed = git(repository, "diff", "--name-only", identity.commit, commit, "--", *paths).splitlines()
    changed = [path for path in changed if not is_unused(path, with_rust=uses_rust(settings))]
    return f"native code differs from the installed vLLM's ({', '.join(changed[:3])})" if changed else None


def _compiled(
    source: Source, diffs: list[str], installed: Installed, settings: Mapping[str, str], cache: Cache
) -> Native:
    (python, identity), repository, commit = installed, source.repository, source.commit
    assert repository and commit

    def build(folder: Path) -> None:
        compile_commit(repository, commit, diffs, python, settings, cache, folder)
        (folder / _ORIGIN_FILE).write_text(commit)

    toolchain = [str(python), str(identity.torch), str(identity.rocm), architectures(settings)]
    key = digest(
        [content_at(repository, commit, (*NATIVE_SOURCES, "setup.py"), settings), *diffs, *toolchain]
    )
    folder = cache.entry("trees", f"compiled-{key}", build)
    built = (folder / _ORIGIN_FILE).read_text()
    origin = f"a source build of {built[:9]}"
    return Native(python, replace(identity, package=folder / "vllm"), origin, is_own=built == commit)


def native_of_source(
    source: Source,
    patches: Sequence[Patch],
    installed: Installed | None,
    settings: Mapping[str, str],
    cache: Cache,
) -> Native:
    """The cheapest that fits: the installed vLLM, a wheel, a source build."""
    repository, commit = source.repository, source.commit
    if not (repository and commit):
        raise UntestableError(
            "cannot tell which compiled code fits a checkout without git history; "
            "install it on the node, and use --build current"
        )
    installed = installed if installed and installed[1].rocm else None
    diffs = [patch.text for patch in patches if patch.native_paths]
    if source.is_checkout and (
        edits := git(repository, "diff", "--binary", "HEAD", "--", *NATIVE_SOURCES, exact=True)
    ):
        diffs.insert(0, edits)
    reasons = ["a patch or an edit changes native code"]
    if not diffs:

        def over_installed(paths: Sequence[str]) -> Native | None:
            if not installed or _why_not_installed(repository, commit, installed[1], paths, settings):
                return None
            built = installed[1].commit or ""
            return Native(*installed, f"the installed vLLM ({built})", is_own=commit.startswith(built))

        if native := over_installed(BUILD_INPUTS):
            return native
        key = content_at(repository, commit, BUILD_INPUTS, settings)
        try:
            python, built = _from_wheel(key, lambda: lenders(repository, commit, settings), settings, cache)
            return Native(python, identify(python), f"the ROCm wheel of {built[:9]}", is_own=built == commit)
        except _NoWheelError as error:
            no_wheel = str(error)
        if native := over_installed(NATIVE_SOURCES):  # its dependencies differ, as a source build's would
            return native
        why = installed and _why_not_installed(repository, commit, installed[1], NATIVE_SOURCES, settings)
        reasons = [*([why] if why else []), no_wheel]
    if installed and has_compiler(settings):
        return _compiled(source, diffs, installed, settings, cache)
    reasons.append("compiling needs hipcc" if installed else "compiling needs an installed ROCm vLLM's torch")
    fix = "install ROCm's compiler" if diffs else f"the image {IMAGE}:nightly-{commit} would do"
    raise NoRocmBuildError("\n".join([f"no ROCm build of {commit[:9]}: {reasons[0]}; {fix}", *reasons[1:]]))
