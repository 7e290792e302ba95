"""Lists the builds between two ends, from the package index or from a repository's first-parent history."""

import re
from pathlib import Path

from packaging.version import Version

from vrepro.builds.cache import Cache
from vrepro.builds.releases import list_releases
from vrepro.builds.repositories import find_commit, is_ancestor, open_repository
from vrepro.builds.spec import UPSTREAM, Commit, Release, is_url, parse_release, parse_spec
from vrepro.builds.trees import needs_own_build
from vrepro.errors import InputError, UntestableError
from vrepro.process.tools import ToolError, git
from vrepro.redaction import redact
from vrepro.search.bisect.build_range import BuildRange, Find, Revision, short
from vrepro.text import suggestion


def _misordered(good: str, bad: str, find: Find) -> InputError:
    if find == "fix":
        return InputError(
            f"with --find fix, --bad ({bad}) is the old build that fails and --good ({good}) the new one "
            "that passes, but here --good is older; swap them"
        )
    return InputError(
        f"--good ({good}) is newer than --bad ({bad}); swap them, or add --find fix to search for the fix"
    )


def release_range(good: Release, bad: Release, find: Find, releases: list[str]) -> BuildRange:
    for option, end in (("--good", good), ("--bad", bad)):
        if end.version not in releases:
            raise InputError(f"{option}: vLLM has no release {end}; {suggestion(end.version, releases)}")
    old, new = (Version(end.version) for end in ((good, bad) if find == "culprit" else (bad, good)))
    if old > new:
        raise _misordered(good.version, bad.version, find)
    between = sorted((name for name in releases if old <= Version(name) <= new), key=Version)
    build_range = BuildRange(tuple(between), tuple(Revision(name, native=True) for name in between[1:]))
    return build_range.towards_fix() if find == "fix" else build_range


def _resolve(clone: Path, repo: str, option: str, rev: str) -> str:
    try:
        commit = find_commit(clone, rev) or (
            parse_release(rev) and find_commit(clone, f"v{parse_release(rev)}")
        )
    except UntestableError as error:
        raise InputError(str(error)) from error
    if not commit:
        raise InputError(f"{option}: {redact(repo)} has no revision '{rev}'; check the spelling, or fetch it")
    return commit


def _commits(clone: Path, old: str, new: str) -> tuple[list[Revision], str | None]:
    """Oldest first, and the first parent of the oldest."""
    options = ("--first-parent", "--diff-merges=first-parent", "--reverse", "--name-only", "--no-renames")
    # --root and --no-show-signature overrule a user's settings.
    command = ("log", *options, "-z", "--root", "--no-show-signature", "--format=%x00%x00%H %P%n%s")
    changes, parents = [], []
    for header, names in re.findall(
        r"\0\0([0-9a-f]{40}[^\0]*)\0\n?((?:[^\0]+\0)*)",
        git(clone, *command, f"{old}..{new}", "--", purpose="read the repository's history"),
    ):
        hashes, _, subject = header.partition("\n")
        commit, *its_parents = hashes.split()
        files = tuple(names.split("\0")[:-1])
        changes.append(Revision(commit, subject, files, any(map(needs_own_build, files))))
        parents.append(its_parents[0] if its_parents else None)
    return changes, parents[0]


def commit_range(repo: str, clone: Path, good: str, bad: str, find: Find) -> BuildRange:
    ends = [_resolve(clone, repo, "--good", good), _resolve(clone, repo, "--bad", bad)]
    old, new = ends if find == "culprit" else ends[::-1]
    if old == new:
        raise InputError(f"--good and --bad are the same commit, {short(old)}; give two that differ")
    if is_ancestor(clone, new, old):
        raise _misordered(good, bad, find)
    commits, parent = _commits(clone, old, new)
    if not parent:
        raise InputError(
            f"{good} and {bad} share no first-parent history; if the clone is shallow, deepen it"
        )
    notes = []
    if parent != old:
        # A release branch has backported fixes, so its verdict does not hold for the commits after the fork.
        notes.append(f"{short(old)} is on another branch, so the search starts at the fork, {short(parent)}.")
    builds = (parent, *(change.name for change in commits))
    build_range = BuildRange(builds, tuple(commits), repo=repo, clone=clone, notes=tuple(notes))
    return build_range.towards_fix() if find == "fix" else build_range


def _repo_and_revs(good: str, bad: str, repo: str | None) -> tuple[str, str, str]:
    if repo:
        if not is_url(repo) and not Path(repo).expanduser().is_dir():
            raise InputError(f"--repo: there is no repository '{repo}'; give its path or URL")
        return repo if is_url(repo) else str(Path(repo).expanduser().resolve()), good, bad
    if all(parse_release(end) or re.fullmatch(r"[0-9a-f]{7,40}|main", end) for end in (good, bad)):
        return UPSTREAM, good, bad
    if "@" in good and "@" in bad:
        first, second = (parse_spec(end, must_exist=True) for end in (good, bad))
        if isinstance(first, Commit) and isinstance(second, Commit) and first.repo == second.repo:
            return first.repo, first.rev, second.rev
    raise InputError(
        f"cannot search from '{good}' to '{bad}'; give two releases, two commits of vLLM, "
        "or two revisions and their --repo"
    )


def range_between(good: str, bad: str, repo: str | None, find: Find, cache: Cache) -> BuildRange:
    first, second = parse_release(good), parse_release(bad)
    if good == bad or (first and first == second):
        raise InputError(f"--good and --bad are both {good}; give two that differ")
    if first and second and not repo:
        return release_range(first, second, find, list_releases())
    repo, good, bad = _repo_and_revs(good, bad, repo)
    try:
        return commit_range(repo, open_repository(repo, cache, good, bad), good, bad, find)
    except ToolError as error:
        if is_url(repo):
            raise
        raise InputError(str(error)) from error
