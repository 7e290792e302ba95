"""The files in which a build describes itself: its requirements, Dockerfiles and recipes."""

from pathlib import Path

from vrepro.builds.cache import Cache
from vrepro.builds.repositories import open_repository, resolve_commit, unpack
from vrepro.builds.sources import NoSourceArchiveError, release_sources
from vrepro.builds.spec import BuildSpec, Checkout, Commit, Release
from vrepro.digests import digest
from vrepro.process.tools import git

_PATHS = ("requirements", "docker", "recipes", "setup.py")


def source_files_at(repository: Path, commit: str, cache: Cache) -> Path:
    """Commits that agree in these files share one folder."""
    entries = git(repository, "ls-tree", commit, "--", *_PATHS).splitlines()

    def fill(folder: Path) -> None:
        if entries:  # With no path, all would be unpacked.
            unpack(repository, commit, folder, *(entry.partition("\t")[2] for entry in entries))

    return cache.entry("trees", f"files-{digest(entries)}", fill)


def source_files(spec: BuildSpec, cache: Cache) -> Path:
    """A folder, only to be read, with those of `requirements`, `docker`, `recipes` and `setup.py` it has."""
    match spec:
        case Release(version):
            return release_sources(version, cache)
        case Checkout(path):
            return path
        case Commit(repo, rev):
            repository = open_repository(repo, cache, rev)
            return source_files_at(repository, resolve_commit(repository, rev, repo), cache)
    raise NoSourceArchiveError(f"the build {spec} comes without its sources; name a release or a commit")
