"""Reruns a memory fault on real GPUs with serialized launches, so that it names its kernel."""

import threading
from pathlib import Path

from vrepro.cluster.cluster import Cluster
from vrepro.diagnose.fault_site import FaultSite, find_fault_site
from vrepro.errors import InputError
from vrepro.records import FaultLocation, Result
from vrepro.runs.job import Progress
from vrepro.runs.plan import Plan
from vrepro.runs.team import job_for
from vrepro.store.folders import RunFolder, write_result

_LOG_KERNELS, _LOG_LOCATION = 0x80, 0x10000
_LOG_UNDOCUMENTED = 0x7FF00000  # newer HIP runtimes log a kernel's name under a bit that the docs do not list

# Each runtime ignores the other's variables.
SERIALIZED_LAUNCHES = {
    "AMD_SERIALIZE_KERNEL": "3",  # wait before and after each launch
    "AMD_SERIALIZE_COPY": "3",
    "HIP_LAUNCH_BLOCKING": "1",
    "AMD_LOG_LEVEL": "4",  # level 3 logs the kernel too, but not the process and thread that launched it
    "AMD_LOG_MASK": str(_LOG_KERNELS | _LOG_LOCATION | _LOG_UNDOCUMENTED),
    "CUDA_LAUNCH_BLOCKING": "1",
}


def require_fault_on_real_gpus(result: Result) -> None:
    if not result.has_memory_fault:
        raise InputError(f"{result.id} did not end in a GPU memory fault; `vrepro history` lists the runs")
    if not result.has_fault_on_real_gpus:
        raise InputError(f"{result.id} ran on no real GPU, so serialized launches would show nothing more")


def locate_fault(
    cluster: Cluster, folder: Path, result: Result, plan: Plan, progress: Progress
) -> FaultLocation:
    """Reruns `plan` once, and stores what that showed in `result`, whose folder is `folder`."""
    scenario = plan.scenario.model_copy(update={"env": plan.scenario.env | SERIALIZED_LAUNCHES})
    # Inside the first run's folder, no history, baseline or search finds the rerun.
    job = job_for(cluster, Plan(scenario, plan.profile), RunFolder(folder, scenario, plan.profile), progress)
    rerun = job.settle(lambda: job.run(_same_node(cluster, result), threading.Event()))
    result.fault_location = _location(result, rerun, job.folder.path)
    write_result(folder, result)
    return result.fault_location


def _same_node(cluster: Cluster, result: Result) -> list[str] | None:
    """The node that faulted, while the cluster still has it: the fault may be that node's own."""
    if cluster.is_embedded:
        return None
    names = {server.node for server in result.servers} or {result.ray_node or ""}
    live = [node.name for node in cluster.workers() if node.name in names]
    return live if len(live) == len(names) else None


def _location(first: Result, rerun: Result, rerun_folder: Path) -> FaultLocation:
    location = FaultLocation(outcome="not_reproduced", rerun=rerun.id)
    if rerun.build.id and rerun.build.id != first.build.id:
        location.other_build = str(rerun.build)
    if rerun.has_memory_fault:
        sites = (find_fault_site(log.read_bytes()) for log in sorted(rerun_folder.glob("*.log")))
        unknown = FaultSite(kernel=None, stack=[], in_graph_replay=False)
        site = next((site for site in sites if site and (site.kernel or site.stack)), unknown)
        location.outcome = "in_graph_replay" if site.in_graph_replay else "reproduced"
        location.kernel, location.stack = site.kernel, site.stack
    elif rerun.failure and rerun.failure.kind != "expectation":  # a serialized run may miss a limit on time
        location.outcome = "untestable" if rerun.verdict == "untestable" else "other_failure"
        location.title = rerun.failure.title
    return location
