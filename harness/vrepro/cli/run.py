"""`vrepro run`."""

from pathlib import Path
from typing import Annotated, Unpack

import typer

import vrepro
from vrepro.cli import options
from vrepro.errors import InputError
from vrepro.options import Options


@options.with_run_options()
def run(
    scenario: options.ScenarioArgument,
    repeat: Annotated[
        int, typer.Option(min=1, max=10_000, metavar="N", help="Run N times. One failure fails them all.")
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
    as_json: options.Json = False,
    **shared: Unpack[Options],
) -> None:
    """Run one scenario as a Ray job."""
    import json
    from collections import Counter

    from vrepro.report.terminal import console, print_summary

    if detach and (not shared.get("address") or repeat > 1):
        raise InputError("--detach leaves one run on a cluster; give --address, and no --repeat")
    if detach and locate_fault:
        raise InputError("--locate-fault cannot follow a detached run; use `vrepro locate` after `attach`")
    if detach:
        return _detach(scenario, shared, as_json)
    output, runs = console(stderr=as_json), []

    def show(result: vrepro.Result) -> None:
        runs.append(result)
        print_summary(output, result, Path(shared["results"], result.id))

    deciding = vrepro.run(
        scenario, repeat=repeat, locate_fault=locate_fault, on_result=show, progress=True, **shared
    )
    document = deciding.model_dump(mode="json")
    if repeat > 1:
        counts = Counter(result.verdict for result in runs)
        output.print(
            f"{counts['fail']} of {repeat} failed, {counts['pass']} passed, {counts['untestable']} untestable"
        )
        document["runs"] = [result.model_dump(mode="json") for result in runs]
    if as_json:
        print(json.dumps(document, indent=1))
    raise typer.Exit(options.EXIT_CODES[deciding.verdict])


def _detach(scenario: str, shared: Options, as_json: bool) -> None:
    import json

    from vrepro.api.common import announce, file_of, open_runner, say
    from vrepro.report.live import LiveProgress
    from vrepro.runs import plan_run

    with open_runner(shared) as runner:
        announce(True, plan := plan_run(file_of(scenario, shared.get("build")), runner.cluster, **shared))
        with LiveProgress() as progress:
            run_id, handle = runner.detach(plan, progress)
    say(True, f"started on node {handle.node}; `vrepro attach {run_id}` collects it")
    print(json.dumps({"id": run_id, "ray_job_id": handle.job_id}) if as_json else run_id)
