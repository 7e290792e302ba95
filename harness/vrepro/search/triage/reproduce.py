"""The first stage: climb from the cheapest run to the dearest, until one fails as reported."""

from collections.abc import Iterator

from packaging.version import Version

from vrepro.builds.cache import Cache
from vrepro.builds.releases import release_tree
from vrepro.builds.repositories import find_commit, open_repository
from vrepro.builds.spec import PINNED_RELEASE
from vrepro.process.tools import git
from vrepro.search.triage.methods import Method
from vrepro.search.triage.reading import Report
from vrepro.search.triage.symptom import NEEDS_HARDWARE
from vrepro.search.triage.trials import Attempt, Trials
from vrepro.search.triage.versions import OLDEST_DESCRIBED, around, by_traceback, describable, frames_in

_BUILDS_A_METHOD, _BUILDS_FOR_THE_CHEAPEST = 2, 4


def first_builds(report: Report, releases: list[str], repo: str | None, cache: Cache) -> list[str]:
    """The builds that may have the failure, the likeliest first."""
    machine = report.machine
    builds = list(dict.fromkeys(name for version in machine.versions for name in around(version, releases)))
    if not builds:
        frames = frames_in(report.text)
        builds = by_traceback(frames, describable(releases), lambda name: release_tree(name, cache))
        if not report.symptom.causes or report.symptom.kind in NEEDS_HARDWARE:
            builds = builds[:1]  # No other release could confirm the failure either.
    named = None if machine.release else machine.commit
    if repo and named and (commit := _commit_to_run(repo, named, cache, report.is_trusted)):
        builds.insert(0, f"{repo}@{commit}")
    return builds


def _commit_to_run(repo: str, named: str, cache: Cache, is_trusted: bool) -> str | None:
    """GitHub also serves the commits of anyone's pull request, so a stranger's must be on a branch or tag."""
    if is_trusted:
        return find_commit(open_repository(repo, cache, named), named)
    if not (commit := find_commit(path := open_repository(repo, cache), named)):
        return None
    refs = ("refs/heads", "refs/tags", "refs/remotes/*/main")
    return commit if git(path, "for-each-ref", "--count=1", "--contains", commit, *refs) else None


def why_these_builds(
    report: Report, builds: list[str], methods: list[Method], repo: str | None
) -> str | None:
    """A note, unless the report's own build is what runs."""
    machine = report.machine
    if "@" in builds[0]:
        return None
    if Version(builds[0]) < OLDEST_DESCRIBED and not all(method.is_real for method in methods):
        instead = " and ".join(_for_a_described_gpu(builds))
        return f"vLLM {machine.version} is too old for a described GPU, which runs {instead} in its place"
    if builds[0] == machine.release:
        return None
    why = f"{machine.version} is no release" if machine.version else "the report names no version"
    if machine.commit:
        lack = "is on no branch or tag of the repository" if repo else "runs only with --repo"
        why = f"the commit {machine.commit[:9]} {lack}"
    return f"{why}, so the releases that fit the report best are tried"


def _for_a_described_gpu(builds: list[str]) -> list[str]:
    usable = [name for name in builds if not name[:1].isdigit() or Version(name) >= OLDEST_DESCRIBED]
    return usable or [str(OLDEST_DESCRIBED), PINNED_RELEASE]


def climb(
    report: Report, methods: list[Method], builds: list[str], trials: Trials, *, is_given: bool
) -> Iterator[Attempt]:
    """The last attempt shows the failure, if any does. With `is_given`, the user chose the build."""
    made: list[Attempt] = []

    def verdicts(profile: str | None, build: str) -> set[str]:
        return {one.result.verdict for one in made if (one.method.profile, one.build) == (profile, build)}

    def is_worth_it(method: Method, build: str) -> bool:
        before = verdicts(method.after_a_pass_of, build)
        return (not before or "pass" in before) and "pass" not in verdicts(method.unless_a_pass_of, build)

    image = (
        [build] if (build := report.scenario.get("build", "")).startswith("image:") and not is_given else []
    )
    rounds = [
        (
            method,
            builds if is_given else [*image, *builds] if method.is_real else _for_a_described_gpu(builds),
        )
        for method in methods
    ]
    # The unlikely builds come last, and get only the cheapest kind of run.
    cheapest = [(method, its) for method, its in rounds[:1] if not method.is_real]
    rounds = [
        *((method, its[:_BUILDS_FOR_THE_CHEAPEST]) for method, its in cheapest),
        *((method, its[:_BUILDS_A_METHOD]) for method, its in rounds[len(cheapest) :]),
        *((method, its[_BUILDS_FOR_THE_CHEAPEST:]) for method, its in cheapest),
    ]
    for method, its_builds in rounds:
        lacks: set[str] = set()
        for build in (build for build in its_builds if is_worth_it(method, build)):
            for number in range(method.tries):
                made.append(attempt := trials.run("reproduce", method, build, number))
                yield attempt
                if report.symptom.shows_in(attempt.result):
                    return
                if attempt.result.verdict == "untestable":
                    break
            if attempt.result.verdict == "untestable" and (failure := attempt.result.failure):
                if failure.signature in lacks:
                    break  # What two builds lack, the next lacks too.
                lacks.add(failure.signature)
