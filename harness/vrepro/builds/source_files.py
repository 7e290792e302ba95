"""The files in which a build describes itself: its requirements, Dockerfiles and recipes."""

from pathlib import Path

from vrepro.builds.cache import Cache
from vrepro.builds.patches import Patch, apply_patches
from vrepro.builds.repositories import Source, open_repository, resolve_commit, unpack
from vrepro.builds.requirements import Requirements
from vrepro.builds.sources import NoSourceArchiveError, release_sources
from vrepro.builds.spec import BuildSpec, Checkout, Commit, Release
from vrepro.builds.trees import ENVIRONMENT_INPUTS, copy_files
from vrepro.digests import digest, digest_files
from vrepro.paths import files_under
from vrepro.process.tools import git
from vrepro.redaction import redact

_PATHS = ("requirements", "docker", "recipes", "setup.py")


def source_files_at(repository: Path, commit: str, cache: Cache) -> Path:
    """Commits that agree in these files share one folder."""
    entries = git(repository, "ls-tree", commit, "--", *_PATHS).splitlines()

    def fill(folder: Path) -> None:
        if entries:  # With no path, all would be unpacked.
            unpack(repository, commit, folder, *(entry.partition("\t")[2] for entry in entries))

    return cache.entry("trees", f"files-{digest(entries)}", fill)


def source_files(spec: BuildSpec, cache: Cache) -> Path:
    """A read-only folder with the build's `requirements`, `docker`, `recipes` and `setup.py`, if any."""
    match spec:
        case Release(version):
            return release_sources(version, cache)
        case Checkout(path):
            return path
        case Commit(repo, rev):
            repository = open_repository(repo, cache, rev)
            return source_files_at(repository, resolve_commit(repository, rev, repo), cache)
    raise NoSourceArchiveError(f"the build {spec} comes without its sources; name a release or a commit")


def _patched(folder: Path, patches: list[Patch], name: str, cache: Cache) -> Path:
    """A pull request's diff may add a dependency."""
    changed = sorted({path for patch in patches for path in patch.paths}.intersection(ENVIRONMENT_INPUTS))
    if not changed:
        return folder
    files = [file for path in _PATHS for file in files_under(folder / path)]

    def apply(copy: Path) -> None:
        copy_files(folder, files, copy)
        apply_patches(copy, patches, name, cache, only=changed)

    key = digest([digest_files(folder, files), *(patch.text for patch in patches)])
    return cache.entry("trees", f"files-{key}", apply)


def own_requirements(
    spec: BuildSpec, source: Source | None, patches: list[Patch], cache: Cache
) -> Requirements | None:
    """None if the build has none to read."""
    try:
        if isinstance(spec, Commit) and source and source.repository and source.commit:
            folder = source_files_at(source.repository, source.commit, cache)  # A branch may have moved.
        else:
            folder = source_files(spec, cache)
    except NoSourceArchiveError:
        return None
    return Requirements.read(_patched(folder, patches, redact(str(spec)), cache))
