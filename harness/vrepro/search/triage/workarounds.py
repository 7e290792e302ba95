"""Run what the report says works. If that fails in the same way, the run may have another cause."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from vrepro.importer.mentions import AITER_SWITCH
from vrepro.importer.prose import Workaround
from vrepro.importer.settings import Evidence, Settings, changed, difference
from vrepro.search.triage.builds import for_a_described_gpu
from vrepro.search.triage.methods import Method
from vrepro.search.triage.reading import Report
from vrepro.search.triage.result import WorkaroundRun
from vrepro.search.triage.starting_point import is_on, without_aiter
from vrepro.search.triage.trials import Attempt, Trials

_MOST_WORKAROUNDS = 2


def working_settings(report: Report, workaround: Workaround) -> Settings:
    """The failing set-up's own, if the guard keeps a part of the workaround from running."""
    added = {one.name: one.value for one in workaround.changes if not one.is_absent}
    if report.allowed(added).settings != added:
        return report.settings
    settings = changed(report.settings, workaround.changes)
    if is_on(settings.get(AITER_SWITCH)):
        return settings
    ours = {name: settings[name] for name in settings if name not in added}
    ours = {name: value for name, value in ours.items() if report.sources[name].evidence is Evidence.RECIPE}
    return {
        name: value for name, value in settings.items() if name not in ours or name in without_aiter(ours)
    }


def distinct_workarounds(report: Report) -> dict[str, tuple[Settings, str | None]]:
    """Those that differ from the failing set-up, by the difference in words. Each may name a release."""
    found: dict[str, tuple[Settings, str | None]] = {}
    for workaround in sorted(report.workarounds, key=lambda one: bool(one.release)):
        settings, release = working_settings(report, workaround), workaround.release
        release = None if release == report.builds.first else release
        changes = [*([f"vLLM {release}"] if release else []), *difference(report.settings, settings)]
        if changes:
            found[", ".join(map(str, changes))] = settings, release
    return found


def try_workarounds(
    report: Report, deciding: Attempt, methods_of: Callable[[Report], list[Method]], trials: Trials
) -> Iterator[WorkaroundRun]:
    """Each in the kind of run that decided the outcome."""
    ways = list(distinct_workarounds(report).items())
    for number, (change, (settings, release)) in enumerate(ways, 1):
        working = report.with_settings(settings, Evidence.SENTENCE)
        method = next((one for one in methods_of(working) if one.name == deciding.method.name), None)
        # A workaround that turns compiling or AITER off has no run of that kind, so it gets the plainest.
        method = method or methods_of(working)[0]
        usable = (
            report.builds.releases
            if method.is_real or not release
            else for_a_described_gpu(report.builds.releases)
        )
        if number > _MOST_WORKAROUNDS or (release and release not in usable):
            yield WorkaroundRun(change=change, outcome="not_run")
            continue
        labelled = replace(method, name=f"{method.name}, workaround {number}")
        result = trials.run("reproduce", labelled, release or deciding.build).result
        yield WorkaroundRun(
            change=change,
            outcome="fails_as_reported" if report.symptom.shows_in(result) else result.verdict,
            run=result.id,
        )
