"""`vrepro bisect`."""

from typing import Annotated, Literal

import typer

from vrepro.cli import options
from vrepro.errors import ExitCode

EXIT_CODES = {
    "found": ExitCode.PASSED,
    "not_reproduced": ExitCode.FAILED,
    "bad_at_good": ExitCode.FAILED,
    "range": ExitCode.UNTESTABLE,
    "inconclusive": ExitCode.UNTESTABLE,
}


def bisect(
    scenario: options.ScenarioArgument,
    good: Annotated[str, typer.Option(metavar="REV", help="A release or revision that passes.")],
    bad: Annotated[str, typer.Option(metavar="REV", help="One that fails.")],
    repo: Annotated[
        str | None, typer.Option("--repo", metavar="REPO", help="Search this path's or URL's commits.")
    ] = None,
    find: Annotated[
        Literal["culprit", "fix"], typer.Option(help="For a fix, --bad is the older end.")
    ] = "culprit",
    metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Follow a figure: kv_cache_tokens, accuracy, throughput, ..."),
    ] = None,
    any_failure: Annotated[
        bool, typer.Option("--any-failure", help="Count every failure, not only the bad end's.")
    ] = False,
    confidence: Annotated[float, typer.Option(metavar="P", help="Stop when this sure.")] = 0.99,
    min_rate: Annotated[
        float, typer.Option(metavar="P", help="Give up if the bad end fails more rarely than this.")
    ] = 0.25,
    max_runs: options.MaxRuns = 300,
    max_time: options.MaxTime = None,
    parallel: options.Parallel = None,
    fresh: options.Fresh = False,
    profile: options.Profile = None,
    backend: options.SearchBackend = None,
    patches: options.Patches = None,
    aiter: options.Aiter = None,
    aiter_repo: options.AiterRepo = None,
    settings: options.Settings = None,
    hf_config: options.HfConfig = None,
    address: options.Address = None,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """Find the release or commit that broke a scenario, or fixed it.

    After a kill, the same command goes on. Exits 0 when it names one, 1 when the ends are not as given,
    and 125 for a range or no conclusion.
    """
    import sys

    from vrepro.builds.cache import Cache
    from vrepro.cli.running import announce, seconds_of
    from vrepro.cluster.cluster import Cluster
    from vrepro.report.bisect import BisectProgress, describe_range, print_bisect
    from vrepro.report.terminal import console
    from vrepro.runs import Runner
    from vrepro.scenario import load_scenario
    from vrepro.search.bisect.bisection import BisectTarget
    from vrepro.search.bisect.plan import plan_bisect
    from vrepro.search.bisect.stages import run_bisect
    from vrepro.search.driver import Budget, default_width

    file, budget = load_scenario(scenario), Budget(max_runs, seconds_of(max_time))
    target = BisectTarget(metric, any_failure, confidence, min_rate)
    with Cluster(address) as cluster, Cache(lambda detail: print(detail, file=sys.stderr)) as cache:
        bisect_plan = plan_bisect(
            file,
            cluster,
            cache,
            good=good,
            bad=bad,
            repo=repo,
            find=find,
            target=target,
            profile=profile,
            backend=backend,
            patches=patches or (),
            aiter=aiter,
            aiter_repo=aiter_repo,
            settings=options.all_settings(settings, hf_config),
        )
        width = parallel or default_width(cluster, bisect_plan.base)
        announce(bisect_plan.base)
        print(describe_range(bisect_plan.build_range), file=sys.stderr)
        with BisectProgress(width) as progress:
            run = Runner(cluster, results, confirms_on_other_nodes=True).run
            answer = run_bisect(
                bisect_plan,
                run,
                results,
                cache,
                width=width,
                budget=budget,
                fresh=fresh,
                watcher=progress,
                marked_nodes=cluster.bad_nodes.reasons,
            )
    print_bisect(console(stderr=as_json), answer)
    if as_json:
        print(answer.model_dump_json(indent=1))
    raise typer.Exit(EXIT_CODES[answer.outcome])
