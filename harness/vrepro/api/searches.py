"""`sweep`, `bisect`, `matrix` and `minimize`."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Unpack

from pydantic import Field, PositiveInt

from vrepro.api.common import ScenarioLike, announce, checked, file_of, open_runner, say, seconds_of
from vrepro.builds.cache import Cache
from vrepro.errors import InputError
from vrepro.nights.known import load_known_bugs
from vrepro.nights.summary import Sweep
from vrepro.options import Options
from vrepro.records import Result
from vrepro.report.bisect import BisectProgress, describe_range
from vrepro.report.junit import junit_xml
from vrepro.report.progress import SearchProgress
from vrepro.report.site.pages import write_site
from vrepro.report.sweep import outline
from vrepro.report.webhook import check_webhook, post
from vrepro.search.backends import plan_with_fallback
from vrepro.search.bisect.bisection import BisectTarget
from vrepro.search.bisect.build_range import Find
from vrepro.search.bisect.plan import BisectPlan, plan_bisect
from vrepro.search.bisect.result import BisectResult
from vrepro.search.bisect.stages import run_bisect
from vrepro.search.driver import Budget
from vrepro.search.matrix.cells import cell_values, plan_cells
from vrepro.search.matrix.sampling import run_matrix
from vrepro.search.matrix.table import Matrix
from vrepro.search.minimize.reduction import Minimized, Reduction, run_minimize
from vrepro.search.room import search_width
from vrepro.search.sweep.cells import SweepCell, SweepSelection
from vrepro.search.sweep.night import SweepPolicy, run_sweep

Parallel = Annotated[int, Field(ge=1, le=64)] | None


class SweepResult(Sweep):
    runs: list[Result]


def write_junit(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--junit: cannot write {path}: {error.strerror}; name another file") from error


def write_reports(store: Path, night: Sweep, junit: str | Path | None, progress: bool) -> None:
    try:
        say(progress, f"report: {write_site(store)[0]}")
    except InputError as error:
        say(True, f"vrepro: {error}")
    if junit:
        write_junit(Path(junit), junit_xml(store, night))


@checked
def sweep(
    scenarios: Sequence[str | Path] | str | Path = (),
    *,
    tags: Sequence[str] = (),
    builds: Sequence[str] = (),
    against: str | None = None,
    backends: Sequence[str] = (),
    known: Sequence[str | Path] = (),
    retries: Annotated[int, Field(ge=0, le=20)] = 1,
    bisect: bool = False,
    repo: str | Path | None = None,
    max_time: str | float | None = None,
    parallel: Parallel = None,
    fresh: bool = False,
    webhook: str | None = None,
    junit: str | Path | None = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> SweepResult:
    """Runs many scenarios, says what changed since the last sweep, and writes the store's report.

    With `against`, it compares with that build instead, and leaves the nights as they are.
    """

    def report_so_far() -> None:
        """If the sweep is killed, the night before must not stand for it."""
        with contextlib.suppress(InputError):  # The last report says why.
            if selection.purpose == "night":
                write_site(runner.store)

    def announce_all(cells: list[SweepCell]) -> None:
        for plan in {id(cell.plan): cell.plan for cell in cells}.values():
            announce(progress, plan)
        report_so_far()

    def watch(plan: BisectPlan | None) -> SearchProgress:
        if not plan:
            return watchers.enter_context(SearchProgress(quiet=not progress))
        say(progress, f"bisecting {plan.base.scenario.name}: {describe_range(plan.build_range)}")
        return watchers.enter_context(BisectProgress(parallel or 1, quiet=not progress))

    if webhook:
        check_webhook(webhook)
    if junit:
        write_junit(Path(junit), "")
    names = list(map(str, [scenarios] if isinstance(scenarios, str | Path) else scenarios))
    builds = [*builds, *filter(None, [options.pop("build", None)])]
    backends = [*backends, *filter(None, [options.pop("backend", None)])]
    selection = SweepSelection(names, tags, builds, backends, options, against)
    bugs, seconds = load_known_bugs(list(map(Path, known))), seconds_of(max_time)
    policy = SweepPolicy(bugs, retries, seconds, parallel, fresh, bisect, str(repo) if repo else None)
    with open_runner(options, confirms_on_other_nodes=True) as runner, contextlib.ExitStack() as watchers:
        night, runs = run_sweep(
            selection, policy, runner, announce=announce_all, watch=watch, on_failure=report_so_far
        )
    # Trouble with the webhook or the report is always said, and leaves the night's outcome as it is.
    has_news = outline(night.news) or night.marked_nodes
    if webhook and has_news and night.purpose != "gate" and (trouble := post(webhook, night)):
        say(True, f"vrepro: {trouble}")
    write_reports(runner.store, night, junit, progress)
    return SweepResult(**dict(night), runs=runs)


@checked
def bisect(
    scenario: ScenarioLike,
    *,
    good: str,
    bad: str,
    repo: str | Path | None = None,
    find: Find = "culprit",
    metric: str | None = None,
    any_failure: bool = False,
    hold_tests: bool = False,
    dry_first: bool = False,
    confidence: float = 0.99,
    min_rate: float = 0.25,
    max_runs: PositiveInt = 300,
    max_time: str | float | None = None,
    parallel: Parallel = None,
    fresh: bool = False,
    progress: bool = False,
    **options: Unpack[Options],
) -> BisectResult:
    """Finds the release or commit that broke a scenario, or fixed it."""
    if options.get("build"):
        raise InputError("bisect chooses its builds; give 'good' and 'bad' in place of 'build'")
    file, budget = file_of(scenario, None), Budget(max_runs, seconds_of(max_time))
    target = BisectTarget(metric, any_failure, confidence, min_rate)
    with (
        open_runner(options, confirms_on_other_nodes=True) as runner,
        Cache(lambda text: say(progress, text)) as cache,
    ):
        plan = plan_bisect(
            file,
            runner.cluster,
            cache,
            good=good,
            bad=bad,
            repo=str(repo) if repo else None,
            find=find,
            target=target,
            hold_tests=hold_tests,
            dry_first=dry_first,
            **options,
        )
        width = parallel or search_width(runner.cluster, plan.base)
        announce(progress, plan.base)
        say(progress, describe_range(plan.build_range))
        with BisectProgress(width, quiet=not progress) as watcher:
            return run_bisect(
                plan,
                runner.run,
                runner.store,
                cache,
                width=width,
                budget=budget,
                fresh=fresh,
                watcher=watcher,
                marked_nodes=runner.cluster.bad_nodes.reasons,
            )


@checked
def matrix(
    scenario: ScenarioLike,
    *,
    vary: Annotated[
        Mapping[str, Annotated[Sequence[str | bool | int | float], Field(min_length=1)]], Field(min_length=1)
    ],
    one_at_a_time: bool = False,
    repeat: PositiveInt = 1,
    max_time: str | float | None = None,
    parallel: Parallel = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> Matrix:
    """Runs a scenario with each key of `vary` set to each of its values, and counts the failures."""
    axes = {key: list(dict.fromkeys(map(str, values))) for key, values in vary.items()}
    cells = cell_values(axes, one_at_a_time=one_at_a_time, repeat=repeat)
    file, budget = file_of(scenario, options.get("build")), Budget(seconds=seconds_of(max_time))
    with open_runner(options) as runner, SearchProgress(quiet=not progress) as watcher:
        plans = plan_cells(file, runner.cluster, axes, cells, options)
        announce(progress, plans[cells[0]], f"[{len(cells)} cells × {repeat}] ")
        width = parallel or search_width(runner.cluster, plans[cells[0]])
        return run_matrix(
            list(axes), plans, runner, repeat=repeat, width=width, budget=budget, watcher=watcher
        )


@checked
def minimize(
    scenario: ScenarioLike,
    *,
    tries: PositiveInt = 8,
    max_runs: PositiveInt = 200,
    max_time: str | float | None = None,
    parallel: Parallel = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> Minimized:
    """Shrinks a failing scenario to the smallest that fails in the same way."""
    file, budget = file_of(scenario, options.get("build")), Budget(max_runs, seconds_of(max_time))
    with open_runner(options) as runner:
        plan, upstream = plan_with_fallback(file, runner.cluster, options)
        announce(progress, plan)
        reduction, width = Reduction(plan, tries, upstream), parallel or search_width(runner.cluster, plan)
        with SearchProgress(reduction.describe, quiet=not progress) as watcher:
            return run_minimize(reduction, runner, width=width, budget=budget, watcher=watcher)
