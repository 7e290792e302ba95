"""`vrepro run`."""

from typing import Annotated

import typer

from vrepro.cli import options


def run(
    scenario: options.ScenarioArgument,
    build: options.Build = None,
    profile: options.Profile = None,
    backend: options.Backend = None,
    patches: options.Patches = None,
    aiter: options.Aiter = None,
    aiter_repo: options.AiterRepo = None,
    settings: options.Settings = None,
    repeat: Annotated[
        int, typer.Option(min=1, max=10_000, metavar="N", help="One failure fails them all.")
    ] = 1,
    address: options.Address = None,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """Run one scenario as a Ray job."""
    import json
    from collections import Counter

    from vrepro.builds.aiter import aiter_option
    from vrepro.cli.running import EXIT_CODES, announce, run_with_progress
    from vrepro.cluster.cluster import Cluster
    from vrepro.report.terminal import console, print_summary
    from vrepro.runs import Runner, plan_run
    from vrepro.scenario import load_scenario

    file, output, runs = load_scenario(scenario), console(stderr=as_json), []
    with Cluster(address) as cluster:
        plan = plan_run(
            file,
            cluster,
            profile=profile,
            backend=backend,
            build=build,
            patches=patches or (),
            aiter=aiter_option(aiter, aiter_repo),
            settings=settings or (),
        )
        for number in range(1, repeat + 1):
            announce(plan, f"[{number}/{repeat}] " if repeat > 1 else "")
            runs.append(run_with_progress(Runner(cluster, results), plan))
            print_summary(output, runs[-1], results / runs[-1].id)
    deciding = min(runs, key=lambda result: ("fail", "untestable", "pass").index(result.verdict))
    document = deciding.model_dump(mode="json")
    if repeat > 1:
        counts = Counter(result.verdict for result in runs)
        output.print(
            f"{counts['fail']} of {repeat} failed, {counts['pass']} passed, {counts['untestable']} untestable"
        )
        document["runs"] = [result.model_dump(mode="json") for result in runs]
    if as_json:
        print(json.dumps(document, indent=1))
    raise typer.Exit(EXIT_CODES[deciding.verdict])
