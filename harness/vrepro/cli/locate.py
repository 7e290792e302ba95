"""`vrepro locate`."""

import typer

from vrepro.cli import options
from vrepro.errors import ExitCode, UntestableError

_EXIT_CODES = {
    "reproduced": ExitCode.PASSED,
    "in_graph_replay": ExitCode.PASSED,
    "not_reproduced": ExitCode.FAILED,
    "other_failure": ExitCode.UNTESTABLE,
    "untestable": ExitCode.UNTESTABLE,
}


def locate(
    run: options.RunArgument = "latest",
    address: options.Address = None,
    results: options.Results = options.DEFAULT_RESULTS,
    as_json: options.Json = False,
) -> None:
    """Rerun a stored memory fault once with serialized launches; add its kernel and stack to the result.

    Exits 0 if the fault came back, 1 if it did not, and 125 if something else ended the rerun.
    """
    from vrepro.api import runs
    from vrepro.cluster.cluster import Cluster
    from vrepro.report.terminal import console, print_summary
    from vrepro.runs import Plan
    from vrepro.runs.fault_rerun import require_fault_on_real_gpus
    from vrepro.store.folders import find_run, read_result, read_scenario

    folder = find_run(run, results)
    result = read_result(folder)
    require_fault_on_real_gpus(result)
    plan = Plan(read_scenario(folder), result.profile)
    with Cluster(address) as cluster:
        if lacking := cluster.lacks(plan.needs):
            raise UntestableError(f"{result.id} {lacking}; give a cluster that has them with --address")
        location = runs.locate(cluster, folder, result, plan, progress=True)
    print_summary(console(stderr=as_json), result, folder)
    if as_json:
        print(result.model_dump_json(indent=1))
    raise typer.Exit(_EXIT_CODES[location.outcome])
