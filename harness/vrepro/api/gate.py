"""`gate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from vrepro.api.common import checked, open_runner, say, seconds_of
from vrepro.api.searches import Parallel, SweepResult, write_junit, write_reports
from vrepro.builds.cache import Cache
from vrepro.errors import InputError
from vrepro.nights.known import load_known_bugs
from vrepro.options import Options
from vrepro.records import Result
from vrepro.report.figures import counted
from vrepro.report.junit import junit_xml
from vrepro.report.progress import SearchProgress
from vrepro.scenario import parse_scenario
from vrepro.scenario.load import FULL
from vrepro.search.gate.checkout import Checkout
from vrepro.search.gate.run import Diff, Gate
from vrepro.search.gate.setups import COMPILE, DRY, MINI
from vrepro.search.sweep.night import SweepPolicy
from vrepro.text import suggestion

_PROFILES = (FULL, DRY, COMPILE, MINI)
_NOT_TAKEN = ("build", "backend", "patches")


def _check(options: Options) -> None:
    if given := next((name for name in _NOT_TAKEN if name in options), None):
        raise InputError(
            f"gate takes no '{given}', since it tests the checkout's own code; use sweep --against"
        )
    if (profile := options.get("profile") or FULL) not in _PROFILES:
        raise InputError(f"--profile: a gate has no profile '{profile}'; {suggestion(profile, _PROFILES)}")
    parse_scenario("{name: gate, model: any}").resolve(settings=options.get("settings", ()))


@checked
def gate(
    checkout: str | Path,
    *,
    against: str | None = None,
    known: Sequence[str | Path] = (),
    max_time: str | float | None = None,
    parallel: Parallel = None,
    fresh: bool = False,
    junit: str | Path | None = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> SweepResult:
    """Compares a checkout of vLLM with its merge base, on set-ups that run the lines which it changes."""
    _check(options)
    bugs, seconds = load_known_bugs(list(map(Path, known))), seconds_of(max_time)
    if junit:
        write_junit(Path(junit), "")
    diff = Diff(Checkout(Path(checkout), against))
    if unrun := diff.judged_unrun(options.get("profile")):
        if junit:
            write_junit(Path(junit), junit_xml(Path(), unrun))
        return SweepResult(**dict(unrun), runs=[])
    say(progress, f"{counted(len(diff.lines), 'changed line')} since {diff.checkout.base[:9]}")
    policy = SweepPolicy(bugs, seconds=seconds, width=parallel, fresh=fresh)
    with (
        open_runner(options, confirms_on_other_nodes=True) as runner,
        Cache() as cache,
        SearchProgress(quiet=not progress) as watcher,
    ):
        judged, runs = Gate(diff, options, policy, runner, cache, watcher).run()
    write_reports(runner.store, judged, junit, progress)
    return SweepResult(**dict(judged), runs=runs)


def fill_index(
    checkout: Path, against: str | None, max_time: str | None, parallel: int | None, options: Options
) -> list[Result]:
    """For `gate --fill-index`."""
    _check(options)
    diff, policy = (
        Diff(Checkout(checkout, against)),
        SweepPolicy(seconds=seconds_of(max_time), width=parallel),
    )
    with open_runner(options) as runner, Cache() as cache, SearchProgress() as watcher:
        return Gate(diff, options, policy, runner, cache, watcher).fill_index()
