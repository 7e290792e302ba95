"""Chooses how a spec becomes a build on this node."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vrepro.builds.aiter import aiter_tree, parse_aiter, pin_in, pin_of
from vrepro.builds.build import Build
from vrepro.builds.cache import Cache
from vrepro.builds.environments import environment_for, pinned_requirements
from vrepro.builds.image_parity import with_packages_from_git, with_rocm_headers
from vrepro.builds.images import image_build
from vrepro.builds.installed import find_installed, identify, installed_id, installed_tree, over_compiled_code
from vrepro.builds.native import (
    IMAGE,
    Installed,
    Native,
    NoRocmBuildError,
    native_of_release,
    native_of_source,
)
from vrepro.builds.patches import Patch, patched_tree, refuse_native
from vrepro.builds.releases import release_tree
from vrepro.builds.repositories import Source, checkout_source, commit_source
from vrepro.builds.requirements import Requirements
from vrepro.builds.resolver import added_packages
from vrepro.builds.source_files import own_requirements
from vrepro.builds.sources import NoSourceArchiveError, archived_before, release_sources
from vrepro.builds.spec import (
    PINNED_RELEASE,
    BuildSpec,
    Checkout,
    Commit,
    Current,
    Image,
    Release,
    parse_spec,
)
from vrepro.builds.trees import BASE_DOCKERFILE
from vrepro.errors import UntestableError
from vrepro.redaction import redact


def prepare_build(
    text: str | None,
    patch_files: Sequence[Path],
    cache: Cache,
    *,
    on_amd: bool = False,
    aiter: str | None = None,
    env: Mapping[str, str] | None = None,
    packages: Sequence[str] = (),
) -> Build:
    """Without a spec: the installed vLLM, else the pinned release.

    `on_amd` means a real AMD GPU. `env` goes over the node's variables, for finding wheels and compiling.
    """
    spec = parse_spec(text) if text else None
    patches = [Patch.read(path) for path in patch_files]
    installed = find_installed() if on_amd or spec in (None, Current()) else None
    spec = spec or (Current() if installed else Release(PINNED_RELEASE))
    # vLLM's image sets MAX_JOBS to 16. Without it, a compile takes the node's cores.
    inherited = {name: value for name, value in os.environ.items() if name != "MAX_JOBS"}
    name, settings = redact(str(spec)), {**inherited, **(env or {})}
    source = None
    if isinstance(spec, Checkout | Commit):
        source = checkout_source(spec, cache) if isinstance(spec, Checkout) else commit_source(spec, cache)
    if isinstance(spec, Image):
        build = image_build(spec.name, patches, cache)
    elif isinstance(spec, Current):
        build = _as_installed(name, _current(installed, on_amd), patches, cache)
    elif not on_amd:
        build = _python_only(name, spec, source or Source(release_tree(str(spec), cache)), patches, cache)
    else:
        try:
            if source:
                native = native_of_source(source, patches, installed, settings, cache)
                build = _over_native(name, source, native, patches, cache, has_own_aiter=bool(aiter))
            else:
                native = native_of_release(str(spec), installed, settings, cache)
                build = _as_installed(name, native, patches, cache)
            if source or not (installed and native.python == installed[0]):
                build = _with_requirements(build, spec, source, patches, cache)
                build = with_packages_from_git(build, native.identity, settings, cache)
                build = with_rocm_headers(build, native.identity, settings, cache)
        except NoRocmBuildError as error:
            build = _official_image(name, source, patches, cache, error)
    if packages:
        added = added_packages(packages, identify(build.python), build.tested, cache)
        build = replace(build, added=(added, *build.added))
    if not aiter:
        return build
    tree = aiter_tree(
        parse_aiter(aiter), pin_of(source) or _pin_of_release(spec, cache), cache, on_amd=on_amd
    )
    return replace(build, id=f"{build.id}-aiter-{tree.commit[:12]}", aiter=tree)


def _with_requirements(
    build: Build, spec: BuildSpec, source: Source | None, patches: list[Patch], cache: Cache
) -> Build:
    """A ROCm wheel runs without its sources, which a node with only a mirror of the wheels cannot get."""
    try:
        return replace(build, requirements=own_requirements(spec, source, patches, cache))
    except UntestableError:
        if source:
            raise
        note = "The release's sources were out of reach, so what its image adds to its wheel is not known."
        return replace(build, unchecked=(*build.unchecked, note))


def _pin_of_release(spec: BuildSpec, cache: Cache) -> str | None:
    if isinstance(spec, Release):
        with contextlib.suppress(NoSourceArchiveError, FileNotFoundError):
            return pin_in((release_sources(str(spec), cache) / BASE_DOCKERFILE).read_text())
    return None


def _official_image(
    name: str, source: Source | None, patches: list[Patch], cache: Cache, lack: NoRocmBuildError
) -> Build:
    """The last resort. A tag can hold other code than it names, so what is inside is checked."""
    if source and source.modified:
        raise lack
    tag = f"nightly-{source.commit}" if source else f"v{name}"
    try:
        build = image_build(f"{IMAGE}:{tag}", patches, cache)
    except UntestableError as error:
        raise UntestableError(f"{lack}\n{error}") from error
    if source:
        is_right = bool(build.commit) and (source.commit or "").startswith(build.commit or "")
    else:
        is_right = (build.version or "").partition("+")[0] == name
    if not is_right:
        raise UntestableError(f"{lack}\n{IMAGE}:{tag} holds another vLLM: {build.version} ({build.commit})")
    return replace(
        build,
        spec=name,
        commit=source.commit if source else build.commit,
        repository=source.repository if source else None,
    )


def _current(installed: Installed | None, on_amd: bool) -> Native:
    if not installed:
        fix = "install its ROCm wheel, or work in its ROCm image" if on_amd else "name a release with --build"
        raise UntestableError(f"this node has no vLLM installed; {fix}")
    if on_amd and not installed[1].rocm:
        raise UntestableError(f"{installed[0]} has no ROCm build of torch; install vLLM's ROCm wheel")
    return Native(*installed, "the installed vLLM")


def _python_only(name: str, spec: BuildSpec, source: Source, patches: list[Patch], cache: Cache) -> Build:
    tree = patched_tree(source.tree, patches, name, cache) if patches else source.tree
    natives = [patch.name for patch in patches if patch.native_paths]
    unchecked = [f"{patch} changes native code, which was not compiled." for patch in natives]
    if not (requirements := own_requirements(spec, source, patches, cache)):
        lender = archived_before(spec.version) if isinstance(spec, Release) else PINNED_RELEASE
        borrowed = Requirements.read(release_sources(lender, cache)) or pinned_requirements(cache)
        requirements = replace(borrowed, is_borrowed=True)
        unchecked.append(f"This build has no requirements/common.txt, so it got the packages of {lender}.")
    build = _from_tree(name, source, tree, patches, environment_for(requirements, cache), unchecked)
    return replace(build, requirements=requirements)


def _from_tree(
    name: str, source: Source, tree: Path, patches: list[Patch], python: Path, unchecked: list[str]
) -> Build:
    return Build(
        spec=name,
        id=tree.name,
        python=python,
        package=tree / "vllm",
        tree=tree,
        version=source.version,
        repository=source.repository,
        commit=source.commit,
        modified=source.modified,
        patches=tuple(patch.name for patch in patches),
        unchecked=tuple(unchecked),
    )


def _as_installed(name: str, native: Native, patches: list[Patch], cache: Cache) -> Build:
    identity = native.identity
    assert identity.package
    refuse_native(patches)
    if patches:
        build = _over_native(name, Source(installed_tree(identity, cache)), native, patches, cache)
    else:
        build = Build(name, installed_id(identity), native.python, identity.package, native=native.origin)
    return replace(_with_aiter_of(native, build), version=identity.version)


def _over_native(
    name: str, source: Source, native: Native, patches: list[Patch], cache: Cache, has_own_aiter: bool = False
) -> Build:
    tree = patched_tree(source.tree, patches, name, cache) if patches else source.tree
    tree = over_compiled_code(tree, native.identity, cache)
    unchecked = []
    if not native.is_own:
        unchecked.append(
            f"The compiled code is that of {native.origin}, which has the same native sources, "
            "apart from the CPU backend's and, unless it is on, the Rust frontend's."
        )
    pin, present = pin_of(source), native.identity.aiter
    if pin and not has_own_aiter and not _is_pinned(present or "", pin):
        unchecked.append(
            f"This commit pins AITER {pin}, but {present or 'none'} is there; see --aiter pinned."
        )
    build = _from_tree(name, source, tree, patches, native.python, unchecked)
    return replace(_with_aiter_of(native, build), native=native.origin)


def _with_aiter_of(native: Native, build: Build) -> Build:
    return replace(
        build,
        aiter_version=native.identity.aiter,
        prebuilt_aiter=native.identity.prebuilt_aiter,
        prebuilt_flydsl=native.identity.prebuilt_flydsl,
    )


def _is_pinned(version: str, pin: str) -> bool:
    """A pin is a tag or a hash. A version that was built from a hash contains it."""
    return version.partition("+")[0] == pin.removeprefix("v") or f"+g{pin[:7]}" in version
