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
    hf_config: options.HfConfig = None,
    repeat: Annotated[
        int, typer.Option(min=1, max=10_000, metavar="N", help="One failure fails them all.")
    ] = 1,
    detach: Annotated[
        bool, typer.Option("--detach", help="Leave the job on the cluster, for `vrepro attach` to collect.")
    ] = False,
    locate_fault: Annotated[
        bool,
        typer.Option(
            "--locate-fault", help="After a memory fault on real GPUs, rerun once to name its kernel."
        ),
    ] = False,
    address: options.Address = None,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """Run one scenario as a Ray job."""
    import json
    import sys
    from collections import Counter

    from vrepro.builds.aiter import aiter_option
    from vrepro.cli.running import EXIT_CODES, announce, deciding_run, locate_with_progress, run_with_progress
    from vrepro.cluster.cluster import Cluster
    from vrepro.errors import InputError
    from vrepro.report.live import LiveProgress
    from vrepro.report.terminal import console, print_summary
    from vrepro.runs import Runner, plan_run
    from vrepro.scenario import load_scenario

    if detach and (not address or repeat > 1):
        raise InputError("--detach leaves one run on a cluster; give --address, and no --repeat")
    if detach and locate_fault:
        raise InputError("--locate-fault cannot follow a detached run; use `vrepro locate` after `attach`")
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
            settings=options.all_settings(settings, hf_config),
        )
        runner = Runner(cluster, results)
        if detach:
            announce(plan)
            with LiveProgress() as progress:
                run_id, handle = runner.detach(plan, progress)
            print(f"started on node {handle.node}; `vrepro attach {run_id}` collects it", file=sys.stderr)
            print(json.dumps({"id": run_id, "ray_job_id": handle.job_id}) if as_json else run_id)
            return
        for number in range(1, repeat + 1):
            announce(plan, f"[{number}/{repeat}] " if repeat > 1 else "")
            runs.append(result := run_with_progress(runner, plan))
            if locate_fault and result.has_fault_on_real_gpus:
                locate_with_progress(cluster, results / result.id, result, plan)
                locate_fault = False  # one rerun serves all repeats
            print_summary(output, result, results / result.id)
    deciding = deciding_run(runs)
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
