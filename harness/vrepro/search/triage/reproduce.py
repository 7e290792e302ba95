"""The first stage: climb from the cheapest run to the dearest, until one fails as reported."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from vrepro.importer.settings import Evidence, Settings, difference
from vrepro.records import Failure
from vrepro.search.triage.builds import for_a_described_gpu
from vrepro.search.triage.mending import is_our_setup, mends
from vrepro.search.triage.methods import Method
from vrepro.search.triage.reading import Report
from vrepro.search.triage.trials import Attempt, Trials

_BUILDS_A_METHOD, _BUILDS_FOR_THE_CHEAPEST = 2, 4
_MOST_MENDS = 4


def _rounds(report: Report, methods: list[Method], *, is_given: bool) -> list[tuple[Method, list[str]]]:
    builds, named = report.builds.likeliest, report.scenario.get("build", "")
    image = [named] if named.startswith("image:") else []
    rounds = [
        (method, builds if is_given else [*image, *builds] if method.is_real else for_a_described_gpu(builds))
        for method in methods
    ]
    # The unlikely builds come last, and get only the cheapest kind of run.
    cheapest = [(method, its) for method, its in rounds[:1] if not method.is_real]
    return [
        *((method, its[:_BUILDS_FOR_THE_CHEAPEST]) for method, its in cheapest),
        *((method, its[:_BUILDS_A_METHOD]) for method, its in rounds[len(cheapest) :]),
        *((method, its[_BUILDS_FOR_THE_CHEAPEST:]) for method, its in cheapest),
    ]


class Climb:
    """With `is_given`, the user chose the build."""

    def __init__(
        self, report: Report, methods_of: Callable[[Report], list[Method]], trials: Trials, *, is_given: bool
    ) -> None:
        self.report = report
        """With the set-up as the runs have corrected it."""
        self.attempts: list[Attempt] = []
        """Those with that set-up. The last shows the failure, if any does."""
        self.corrections: list[str] = []
        self._methods_of, self._trials, self._is_given = methods_of, trials, is_given
        self._methods = methods_of(report)

    def _try(self, report: Report, method: Method, build: str, number: int = 0) -> Attempt:
        attempt = self._trials.run("reproduce", method, build, number)
        passes = [one for one in self.attempts if one.build == build and one.result.verdict == "pass"]
        must_boot = method.setup > 1 or (bool(passes) and not method.is_real)
        if is_our_setup(report, attempt.result, must_boot=must_boot):
            return self._trials.disown(attempt)
        return attempt

    def _mend(self, attempt: Attempt) -> None:
        """Keeps each change after which vLLM gets past what stopped it."""
        tried: list[Settings] = [self.report.settings]
        while attempt.is_our_setup and len(tried) <= _MOST_MENDS:
            failure = attempt.result.failure
            assert failure
            settings = next((one for one in mends(self.report, failure) if one not in tried), None)
            if settings is None:
                return
            tried.append(settings)
            report = self.report.with_settings(settings, Evidence.GUESS)
            methods = [replace(method, setup=len(tried)) for method in self._methods_of(report)]
            if not (method := next((one for one in methods if one.name == attempt.method.name), None)):
                continue
            again = self._try(report, method, attempt.build)
            if not _is_stuck(failure, again.result.failure):
                changes = ", ".join(map(str, difference(self.report.settings, settings)))
                self.corrections.append(
                    f"The set-up as we read it stopped at “{failure.title}”. It was corrected: {changes}."
                )
                self.report, self._methods, attempt = report, methods, again

    def _attempts(self) -> Iterator[Attempt]:
        def on(build: str, profile: str | None) -> list[Attempt]:
            return [one for one in self.attempts if (one.method.profile, one.build) == (profile, build)]

        def is_worth_it(method: Method, build: str) -> bool:
            before = {one.result.verdict for one in on(build, method.after_a_pass_of)}
            is_needless = any(one.result.verdict == "pass" for one in on(build, method.unless_a_pass_of))
            is_refused = not method.is_real and any(one.is_our_setup for one in on(build, "dry")[:1])
            return (not before or "pass" in before) and not is_needless and not is_refused

        for method, builds in _rounds(self.report, self._methods, is_given=self._is_given):
            lacks: set[str] = set()
            for build in (build for build in builds if is_worth_it(method, build)):
                for number in range(method.tries):
                    yield (attempt := self._try(self.report, method, build, number))
                    if not attempt.has_tested:
                        break
                if not attempt.has_tested and (failure := attempt.result.failure):
                    if failure.signature in lacks:
                        break  # Stop after two builds are untestable for the same reason.
                    lacks.add(failure.signature)

    def run(self) -> None:
        for attempt in self._attempts():
            self.attempts.append(attempt)  # It counts if the time ends here.
            if attempt.result.verdict != "untestable":
                self._mend(attempt)
                break
        self.attempts.clear()
        for attempt in self._attempts():  # No run is made twice.
            self.attempts.append(attempt)
            if self.report.symptom.shows_in(attempt.result):
                return


def _is_stuck(before: Failure, after: Failure | None) -> bool:
    """More GPUs may be a step on the way, though they still lack memory."""
    return bool(after and after.signature == before.signature and after.kind != "out_of_memory")
