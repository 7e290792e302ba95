"""`vrepro sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from vrepro.cli import options
from vrepro.errors import ExitCode, InputError

EXIT_CODES = {"no_worse": ExitCode.PASSED, "worse": ExitCode.FAILED, "untested": ExitCode.UNTESTABLE}


def sweep(
    scenarios: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SCENARIO]...",
            help="Names, files or folders. By default, all that `list` shows.",
            autocompletion=options.scenario_names,
        ),
    ] = None,
    tags: Annotated[
        list[str] | None, typer.Option("--tag", metavar="TAG", help="Only those with any of these.")
    ] = None,
    builds: Annotated[
        list[str] | None, typer.Option("--build", metavar="SPEC", help="Also 'latest'. May be repeated.")
    ] = None,
    backends: Annotated[
        list[str] | None,
        typer.Option(
            "--backend",
            metavar="NAME",
            help="May be repeated. By default, a bundled scenario runs under both.",
        ),
    ] = None,
    profile: options.Profile = None,
    patches: options.Patches = None,
    settings: options.Settings = None,
    hf_config: options.HfConfig = None,
    known: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Known bugs. By default ./known-bugs.yaml.")
    ] = None,
    retries: Annotated[
        int,
        typer.Option(min=0, max=20, metavar="N", help="More runs of a new failure, or of a change in speed."),
    ] = 1,
    bisect: Annotated[bool, typer.Option("--bisect", help="Find the culprit of each change.")] = False,
    repo: Annotated[
        str | None, typer.Option("--repo", metavar="REPO", help="Where --bisect finds commits.")
    ] = None,
    max_time: Annotated[str | None, typer.Option(metavar="TIME", help="Stop every run by then: 8h.")] = None,
    parallel: options.Parallel = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume a sweep that was killed.")] = False,
    webhook: Annotated[
        str | None,
        typer.Option(envvar="VREPRO_WEBHOOK", metavar="URL", help="Post to it when there is news."),
    ] = None,
    address: options.Address = None,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """Run many scenarios, and say what changed since the last sweep.

    Exits 1 only for a new failure or regression, and 125 if nothing could be tested.
    """
    import contextlib
    import json
    import sys

    from vrepro.cli.running import announce, seconds_of
    from vrepro.cluster.cluster import Cluster
    from vrepro.report.bisect import BisectProgress, describe_range
    from vrepro.report.progress import SearchProgress
    from vrepro.report.site.pages import write_site
    from vrepro.report.sweep import print_sweep
    from vrepro.report.terminal import console
    from vrepro.report.webhook import check_webhook, post
    from vrepro.runs import Runner
    from vrepro.search.bisect.plan import BisectPlan
    from vrepro.search.sweep.cells import SweepCell, SweepSelection
    from vrepro.search.sweep.known import load_known_bugs
    from vrepro.search.sweep.night import SweepPolicy, run_sweep

    def announce_all(cells: list[SweepCell]) -> None:
        for plan in {id(cell.plan): cell.plan for cell in cells}.values():
            announce(plan)

    def watch(bisect_plan: BisectPlan | None) -> SearchProgress:
        if bisect_plan:
            print(
                f"bisecting {bisect_plan.base.scenario.name}: {describe_range(bisect_plan.build_range)}",
                file=sys.stderr,
            )
        return watchers.enter_context(BisectProgress(parallel or 1) if bisect_plan else SearchProgress())

    if webhook:
        check_webhook(webhook)
    selection = SweepSelection(
        scenarios or (),
        tags or (),
        builds or (),
        backends or (),
        profile,
        patches or (),
        options.all_settings(settings, hf_config),
    )
    policy = SweepPolicy(
        load_known_bugs(known or ()), retries, seconds_of(max_time), parallel, fresh, bisect, repo
    )
    with Cluster(address) as cluster, contextlib.ExitStack() as watchers:
        runner = Runner(cluster, results, confirms_on_other_nodes=True)
        night, runs = run_sweep(selection, policy, runner, announce=announce_all, watch=watch)
    print_sweep(console(stderr=as_json), night)
    if as_json:
        print(
            json.dumps(
                night.model_dump(mode="json") | {"runs": [run.model_dump(mode="json") for run in runs]},
                indent=1,
            )
        )
    has_news = night.changes or night.notices or night.marked_nodes or night.outcome == "untested"
    if webhook and has_news and (trouble := post(webhook, night)):
        print(f"vrepro: {trouble}", file=sys.stderr)
    try:
        print(f"report: {write_site(results)[0]}", file=sys.stderr)
    except InputError as error:  # the night's verdict stands
        print(f"vrepro: {error}", file=sys.stderr)
    raise typer.Exit(EXIT_CODES[night.outcome])
