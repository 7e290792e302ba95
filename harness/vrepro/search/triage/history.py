"""Once a failure is reproduced: the releases, and then the commits, that fixed it and that brought it in."""

import math
from collections.abc import Callable
from functools import cached_property

from packaging.version import InvalidVersion, Version

from vrepro.errors import InputError, UntestableError
from vrepro.search.bisect.build_range import Find, short
from vrepro.search.bisect.chooser import BisectVerdict
from vrepro.search.bisect.result import BisectResult
from vrepro.search.bisect.symptoms import SameFailure
from vrepro.search.triage.boundary import Boundary, find_boundary
from vrepro.search.triage.reading import Report
from vrepro.search.triage.result import Triage
from vrepro.search.triage.trials import Attempt, Trials, build_name
from vrepro.search.triage.versions import OLDEST_DESCRIBED

BisectCommits = Callable[[Attempt, str, str, Find], BisectResult]
"""Takes the reproduction, the good end and the bad end."""

_BY_LUCK = 0.01
_RUNS_TO_KNOW_THE_RATE = 4


class History:
    def __init__(
        self,
        report: Report,
        found: Attempt,
        releases: list[str],
        trials: Trials,
        answer: Triage,
        repo: str | None,
        bisect: BisectCommits,
    ) -> None:
        self._report, self._found, self._trials, self._answer = report, found, trials, answer
        self._releases, self._repo, self._bisect = sorted(releases, key=Version), repo, bisect
        self._start = build_name(found.build)

    @cached_property
    def _position(self) -> Version | None:
        """Of the failing build among the releases."""
        for text in (self._found.build, self._found.result.build.version, self._report.machine.version):
            try:
                if (version := Version(Version(str(text)).public)) >= Version("0.2"):
                    return version
            except InvalidVersion:
                continue
        return None

    @cached_property
    def _passes_needed(self) -> int:
        """A CPU repeats itself. On real GPUs a build is clean only once luck is ruled out."""
        method, build = self._found.method, self._found.build
        if not method.is_real:
            return 1
        runs = [self._trials.run("fix", method, build, number) for number in range(_RUNS_TO_KNOW_THE_RATE)]
        rate = sum(self._report.symptom.shows_in(run.result) for run in runs) / (len(runs) + 1)
        return math.ceil(math.log(_BY_LUCK) / math.log(1 - rate))

    def _verdict(self, find: Find, build: str) -> BisectVerdict:
        assert self._found.result.failure
        same = SameFailure(self._found.result.failure)
        cause = self._report.symptom.cause_in(self._found.result)
        for number in range(self._passes_needed):
            result = self._trials.run(find, self._found.method, build, number).result
            if cause and self._report.symptom.cause_in(result) == cause:
                return BisectVerdict.BAD
            if (verdict := same.classify(result)) is not BisectVerdict.GOOD:
                return verdict
        return BisectVerdict.GOOD

    def find_fix(self) -> None:
        answer, newest = self._answer, self._releases[-1]
        newer = [name for name in self._releases if self._position and Version(name) > self._position]
        at_newest = BisectVerdict.BAD if self._position and not newer else self._verdict("fix", newest)
        is_run = newer or not self._position or self._found.build == newest
        answer.newest_release = newest
        answer.newest_fails = (
            None if at_newest is BisectVerdict.SKIP or not is_run else at_newest is BisectVerdict.BAD
        )
        if not is_run:
            answer.findings.append(f"The failing build is newer than the newest release, {newest}.")
        elif answer.newest_fails is None:
            answer.findings.append(f"The newest release, {newest}, did not get far enough to tell.")
        else:
            state = "still fails in this way" if answer.newest_fails else "does not fail in this way"
            answer.findings.append(f"The newest release, {newest}, {state}.")
        ends = Boundary(newest if newer else None, None, [])
        if at_newest is not BisectVerdict.BAD and newer:
            known_good = newest if at_newest is BisectVerdict.GOOD else None
            ends = find_boundary(newer, lambda build: self._verdict("fix", build), known_good)
            answer.fixed_in = None if ends.unknown else ends.first_good
            answer.findings.append(self._fix_in_words(ends))
        if self._repo and (
            ends.first_good or self._verdict("fix", f"{self._repo}@HEAD") is BisectVerdict.GOOD
        ):
            answer.fixed_in = self._commit("fix", ends.first_good or "HEAD", ends.last_bad) or answer.fixed_in

    def _fix_in_words(self, ends: Boundary) -> str:
        last_bad = ends.last_bad or self._start
        if not ends.first_good:
            return f"No fix was found: {last_bad} fails, and no later release could be judged."
        if ends.unknown:
            unknown = f"{', '.join(ends.unknown)} could not be judged"
            return f"It was fixed after {last_bad}, by {ends.first_good} at the latest; {unknown}."
        return f"It was fixed in {ends.first_good}; {last_bad} is the last to fail."

    def find_culprit(self) -> None:
        answer = self._answer
        older = [
            name for name in reversed(self._releases) if self._position and Version(name) < self._position
        ]
        if not self._found.method.is_real:
            older = [name for name in older if Version(name) >= OLDEST_DESCRIBED]
        ends = find_boundary(older, lambda build: self._verdict("culprit", build))
        first_bad = ends.last_bad or self._start
        if not ends.first_good:
            answer.findings.append(
                f"Where it came in is unknown: nothing before {first_bad} could be judged."
            )
            return
        if ends.unknown:
            unknown = f"{', '.join(reversed(ends.unknown))} could not be judged"
            answer.findings.append(
                f"It came in after {ends.first_good}, by {first_bad} at the latest; {unknown}."
            )
        elif first_bad in self._releases:
            answer.introduced_in = first_bad
            answer.findings.append(f"It came in with {first_bad}; {ends.first_good} is the last without it.")
        else:
            answer.findings.append(f"It came in after {ends.first_good}.")
        if self._repo:
            answer.introduced_in = (
                self._commit("culprit", ends.first_good, ends.last_bad) or answer.introduced_in
            )

    def _commit(self, find: Find, good: str, bad: str | None) -> str | None:
        findings, what = self._answer.findings, "fixed it" if find == "fix" else "brought it in"
        try:
            found = self._bisect(self._found, good, bad or self._found.build.rpartition("@")[2], find)
        except (InputError, UntestableError) as error:
            problem = str(error).partition("\n")[0].replace(str(self._repo), "the repository")
            findings.append(f"The commit that {what} was not searched for: {problem}.")
            return None
        assert self._found.result.failure
        if not found.culprit:
            findings.append(f"The commit that {what} was not found. {found.reason}")
        elif found.signature != self._found.result.failure.signature:
            findings.append(f"The commit that {what} was not found: the commits fail in another way.")
        else:
            doubt = " Reverting it did not confirm that." if found.confirmation == "refuted" else ""
            findings.append(f"The commit {short(found.culprit)} {what}: {found.commits[0].subject}.{doubt}")
            return found.culprit
        return None
