"""`vrepro bisect`."""

from typing import Annotated, Literal, Unpack

import typer

import vrepro
from vrepro.cli import options
from vrepro.errors import ExitCode
from vrepro.options import Options

EXIT_CODES = {
    "found": ExitCode.PASSED,
    "not_reproduced": ExitCode.FAILED,
    "bad_at_good": ExitCode.FAILED,
    "range": ExitCode.UNTESTABLE,
    "inconclusive": ExitCode.UNTESTABLE,
}


@options.with_run_options(build=None, backend=options.SearchBackend)
def bisect(
    scenario: options.ScenarioArgument,
    good: Annotated[str, typer.Option(metavar="REV", help="A release or revision that passes.")],
    bad: Annotated[str, typer.Option(metavar="REV", help="A release or revision that fails.")],
    repo: Annotated[
        str | None, typer.Option("--repo", metavar="REPO", help="Search this path's or URL's commits.")
    ] = None,
    find: Annotated[
        Literal["culprit", "fix"], typer.Option(help="For a fix, --bad is the older end.")
    ] = "culprit",
    metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Follow a metric: kv_cache_tokens, accuracy, throughput, ..."),
    ] = None,
    any_failure: Annotated[
        bool, typer.Option("--any-failure", help="Count every failure, not only the bad end's.")
    ] = False,
    hold_tests: Annotated[
        bool, typer.Option("--hold-tests", help="Run the bad end's pytest tests on every build.")
    ] = False,
    dry_first: Annotated[
        bool, typer.Option("--dry-first", help="Search with dry runs; the GPUs only confirm the answer.")
    ] = False,
    confidence: Annotated[float, typer.Option(metavar="P", help="Stop when this sure.")] = 0.99,
    min_rate: Annotated[
        float, typer.Option(metavar="P", help="Give up if the bad end fails more rarely than this.")
    ] = 0.25,
    max_runs: options.MaxRuns = 300,
    max_time: options.MaxTime = None,
    parallel: options.Parallel = None,
    fresh: options.Fresh = False,
    as_json: options.Json = False,
    **shared: Unpack[Options],
) -> None:
    """Find the release or commit that broke a scenario, or fixed it.

    After a kill, the same command resumes. Exits 0 when it names one, 1 when the ends are not as given,
    and 125 for a range or no conclusion.
    """
    from vrepro.report.bisect import print_bisect
    from vrepro.report.terminal import console

    answer = vrepro.bisect(
        scenario,
        good=good,
        bad=bad,
        repo=repo,
        find=find,
        metric=metric,
        any_failure=any_failure,
        hold_tests=hold_tests,
        dry_first=dry_first,
        confidence=confidence,
        min_rate=min_rate,
        max_runs=max_runs,
        max_time=max_time,
        parallel=parallel,
        fresh=fresh,
        progress=True,
        **shared,
    )
    print_bisect(console(stderr=as_json), answer)
    if as_json:
        print(answer.model_dump_json(indent=1))
    raise typer.Exit(EXIT_CODES[answer.outcome])
