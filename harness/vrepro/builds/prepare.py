"""Chooses how a spec becomes a build on this node."""

from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from vrepro.builds.build import Build
from vrepro.builds.cache import Cache
from vrepro.builds.installed import (
    Identity,
    find_installed,
    installed_id,
    installed_tree,
    over_compiled_code,
    require_same_native_code,
)
from vrepro.builds.patches import Patch, patched_tree
from vrepro.builds.releases import release_tree, shared_python
from vrepro.builds.repositories import Source, checkout_source, commit_source
from vrepro.builds.spec import PINNED_RELEASE, Checkout, Commit, Current, Image, Release, parse_spec
from vrepro.diagnose.secrets import redact
from vrepro.errors import UntestableError


def prepare_build(
    text: str | None, patch_files: Sequence[Path], cache: Cache, *, on_amd: bool = False
) -> Build:
    """Without a spec: the installed vLLM, else the pinned release. `on_amd` means a real AMD GPU."""
    spec = parse_spec(text) if text else None
    patches = [Patch.read(path) for path in patch_files]
    if isinstance(spec, Image):
        raise UntestableError(f"cannot start {spec}; run vrepro inside that container, with --build current")
    installed = find_installed() if on_amd or spec in (None, Current()) else None
    spec = spec or (Current() if installed else Release(PINNED_RELEASE))
    if not (on_amd or isinstance(spec, Current)):
        return _python_only(spec, patches, cache)
    if not installed:
        fix = "install its ROCm wheel, or work in its ROCm image" if on_amd else "name a release with --build"
        raise UntestableError(f"this node has no vLLM installed; {fix}")
    if on_amd and not installed[1].rocm:
        raise UntestableError(f"{installed[0]} has no ROCm build of torch; install vLLM's ROCm wheel")
    return _on_installed(spec, patches, *installed, cache)


def _source(spec: Release | Checkout | Commit, cache: Cache) -> Source:
    if isinstance(spec, Release):
        return Source(release_tree(spec.version, cache))
    return checkout_source(spec, cache) if isinstance(spec, Checkout) else commit_source(spec, cache)


def _python_only(spec: Release | Checkout | Commit, patches: list[Patch], cache: Cache) -> Build:
    source, name = _source(spec, cache), redact(str(spec))
    tree = patched_tree(source.tree, patches, name, cache) if patches else source.tree
    return Build(
        spec=name,
        id=tree.name,
        python=shared_python(cache),
        package=tree / "vllm",
        tree=tree,
        commit=source.commit,
        modified=source.modified,
        patches=tuple(patch.name for patch in patches),
        unchecked=tuple(
            f"{patch.name} changes native code, which was not compiled."
            for patch in patches
            if patch.native_paths
        ),
    )


def _on_installed(
    spec: Release | Current | Checkout | Commit,
    patches: list[Patch],
    python: Path,
    identity: Identity,
    cache: Cache,
) -> Build:
    assert identity.package
    name = redact(str(spec))
    if isinstance(spec, Release) and Version(identity.version or "0").public != spec.version:
        raise UntestableError(
            f"this node has vLLM {identity.version}, and the index has only a CUDA build of {spec}; "
            "install that release's ROCm wheel, or work in its ROCm image"
        )
    for patch in patches:
        if patch.native_paths:
            raise UntestableError(
                f"{patch.name} changes native code ({patch.native_paths[0]}); build it, and use --build current"
            )
    if isinstance(spec, Checkout | Commit):
        source = _source(spec, cache)
        require_same_native_code(source, identity)
    elif patches:
        source = Source(installed_tree(identity, cache))
    else:
        return Build(name, installed_id(identity), python, identity.package, compiled=True)
    tree = patched_tree(source.tree, patches, name, cache) if patches else source.tree
    tree = over_compiled_code(tree, identity, cache)
    return Build(
        spec=name,
        id=tree.name,
        python=python,
        package=tree / "vllm",
        tree=tree,
        compiled=True,
        commit=source.commit,
        modified=source.modified,
        patches=tuple(patch.name for patch in patches),
    )
