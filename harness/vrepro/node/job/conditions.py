"""Whether a build meets the `when` of a scenario's `by_version` rule."""

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vrepro.builds.build import Build
from vrepro.builds.repositories import find_commit, is_ancestor
from vrepro.scenario.by_version import COMMIT_CONDITION


def meets(build: Build, when: str) -> bool | None:
    """None if that is unknown: a release has no history, and a clone without tags no version."""
    if condition := COMMIT_CONDITION.fullmatch(when):
        word, commit = condition.groups()
        if not (build.repository and build.commit and find_commit(build.repository, commit)):
            return None
        return is_ancestor(build.repository, commit, build.commit) == (word == "since")
    # A commit on the way to a release counts as that release.
    version = Version(build.version or "0.0.0").base_version
    return None if version == "0.0.0" else SpecifierSet(when).contains(version)
