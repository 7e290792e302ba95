"""`vrepro doctor` on a cluster: one small job on every node."""

import asyncio
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

from vrepro.cluster.cluster import Cluster
from vrepro.cluster.following import Follower, Frame
from vrepro.cluster.nodes import Node
from vrepro.errors import UntestableError
from vrepro.node.health.checks import HealthCheck
from vrepro.node.health.doctor import NodeReport, examine
from vrepro.node.job.spec import JobSpec
from vrepro.scenario import Scenario

_SECONDS_FOR_A_NODE = 600  # its first job may install our dependencies


def _against_ray(node: Node, found: NodeReport) -> HealthCheck:
    says = f"declares {node.gpus}, of which {node.free.gpus:g} are free"
    if found.gpus != node.gpus.count:
        fix = "start its Ray with --num-gpus to match, where /dev/kfd and /dev/dri may be opened"
        level = "error" if found.gpus < node.gpus.count else "warning"
        return HealthCheck.model_validate(
            {"check": "Ray", "level": level, "says": f"{says}; it has {found.gpus}", "fix": fix}
        )
    if node.gpus.count and not node.gpus.name:
        fix = "start its Ray with --labels ray.io/accelerator-type=AMD-Instinct-MI355X-OAM, or its own type"
        return HealthCheck(check="Ray", level="warning", says=f"{says}, of no known type", fix=fix)
    return HealthCheck(check="Ray", says=says)


def _examine_node(cluster: Cluster, node: Node, scenario: Scenario) -> NodeReport:
    job_id, deadline = f"vrepro-doctor-{secrets.token_hex(6)}", time.monotonic() + _SECONDS_FOR_A_NODE
    frames: list[Frame] = []
    follower = Follower(cluster.api, job_id, frames.append)
    try:
        cluster.submit(job_id, scenario, JobSpec(task="doctor"), node)
        job = asyncio.run(follower.until_ended(lambda: time.monotonic() > deadline))
        follower.catch_up()
        if not (frames := [frame for frame in frames if frame["type"] == "evidence"]):
            raise UntestableError((follower.other_output or [job.get("message") or job["status"]])[-1])
    except UntestableError as error:
        fix = f"see `ray job logs {job_id}`, and check the node's Ray"
        failed = HealthCheck(check="Ray", level="error", says=f"it ran no job: {str(error)[:300]}", fix=fix)
        return NodeReport(node=node.name, findings=[failed])
    found = NodeReport.model_validate(frames[-1]["evidence"])
    return NodeReport(node=node.name, gpus=found.gpus, findings=[_against_ray(node, found), *found.findings])


def examine_nodes(cluster: Cluster, scenario: Scenario) -> list[NodeReport]:
    if cluster.is_embedded:
        return [examine(scenario)]
    if not (nodes := [node for node in cluster.survey() if node.cpus]):
        raise UntestableError("no live node has a CPU to run a job on; start a worker")
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda node: _examine_node(cluster, node, scenario), nodes))
