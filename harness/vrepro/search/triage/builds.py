"""The builds that may have a report's failure, the likeliest first."""

from functools import cached_property

from packaging.version import Version

from vrepro.builds.cache import Cache
from vrepro.builds.releases import list_releases, release_tree
from vrepro.builds.repositories import find_commit, open_repository
from vrepro.builds.spec import PINNED_RELEASE
from vrepro.importer.known import Known, known_of
from vrepro.importer.machine import Machine
from vrepro.process.tools import git
from vrepro.search.triage.symptom import NEEDS_HARDWARE, Symptom
from vrepro.search.triage.versions import OLDEST_DESCRIBED, around, by_traceback, describable, frames_in


def for_a_described_gpu(builds: list[str]) -> list[str]:
    usable = [name for name in builds if not name[:1].isdigit() or Version(name) >= OLDEST_DESCRIBED]
    return usable or [str(OLDEST_DESCRIBED), PINNED_RELEASE]


class Builds:
    def __init__(self, cache: Cache, repo: str | None = None, given: str | None = None) -> None:
        self._cache, self._repo, self._given = cache, repo, given
        self.likeliest: list[str] = []
        """Filled by `choose`."""

    @cached_property
    def releases(self) -> list[str]:
        return [name for name in list_releases() if not Version(name).is_prerelease]

    @property
    def first(self) -> str:
        """The one that a described GPU runs first."""
        return self._given or for_a_described_gpu(self.likeliest)[0]

    def choose(self, machine: Machine, text: str, symptom: Symptom, *, trust: bool) -> Known:
        """Returns what the first of them knows."""
        self.likeliest = [self._given] if self._given else self._releases_for(machine, text, symptom)
        named = None if machine.release or self._given else machine.commit
        if self._repo and named and (commit := self._commit_to_run(self._repo, named, trust)):
            self.likeliest.insert(0, f"{self._repo}@{commit}")
        return known_of(self.first, self._cache)

    def _releases_for(self, machine: Machine, text: str, symptom: Symptom) -> list[str]:
        if named := [name for version in machine.versions for name in around(version, self.releases)]:
            return list(dict.fromkeys(named))
        releases = describable(self.releases)
        fitting = by_traceback(frames_in(text), releases, lambda name: release_tree(name, self._cache))
        # Without a failure that a CPU can show, no other release could confirm the report either.
        return fitting if symptom.causes and symptom.kind not in NEEDS_HARDWARE else fitting[:1]

    def _commit_to_run(self, repo: str, named: str, is_trusted: bool) -> str | None:
        """GitHub also serves the commits of anyone's pull request, so a stranger's must be on a branch."""
        if is_trusted:
            return find_commit(open_repository(repo, self._cache, named), named)
        if not (commit := find_commit(path := open_repository(repo, self._cache), named)):
            return None
        refs = ("refs/heads", "refs/tags", "refs/remotes/*/main")
        return commit if git(path, "for-each-ref", "--count=1", "--contains", commit, *refs) else None

    def why(self, machine: Machine, *, is_described: bool) -> str | None:
        """A note, unless the report's own build is what runs."""
        builds = self.likeliest
        if self._given or "@" in builds[0]:
            return None
        if Version(builds[0]) < OLDEST_DESCRIBED and is_described:
            instead = " and ".join(for_a_described_gpu(builds))
            return f"vLLM {machine.version} is too old for a described GPU, which runs {instead} in its place"
        if builds[0] == machine.release:
            return None
        why = f"{machine.version} is no release" if machine.version else "the report names no version"
        if machine.commit:
            lack = "is on no branch or tag of the repository" if self._repo else "runs only with --repo"
            why = f"the commit {machine.commit[:9]} {lack}"
        return f"{why}, so the releases that fit the report best are tried"
