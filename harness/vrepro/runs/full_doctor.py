"""`vrepro doctor --full`: real runs on a node, from the cheapest to the dearest."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

from vrepro.cluster.cluster import Cluster
from vrepro.cluster.nodes import Node
from vrepro.errors import ExitCode, InputError
from vrepro.node.health.checks import HealthCheck
from vrepro.options import Options
from vrepro.paths import shipped_scenarios
from vrepro.records import Record, Result
from vrepro.runs.job import Job, Progress
from vrepro.runs.plan import Plan, plan_run
from vrepro.scenario import load_scenario
from vrepro.store.folders import RunFolder
from vrepro.text import suggestion

_LINES_OF_A_LOG = 300


@dataclass(frozen=True)
class Stage:
    profile: str
    fix: str
    takes_all_gpus: bool = False
    needs_gpu: bool = True
    is_required: bool = False
    """If it fails, later stages would only repeat its error."""


STAGES = (
    Stage("torch", "install what it misses, or work in vLLM's ROCm image", needs_gpu=False, is_required=True),
    Stage("sums", "check the driver's version against ROCm's", takes_all_gpus=True, is_required=True),
    Stage("collective", "run it again with --set env.NCCL_DEBUG=INFO", takes_all_gpus=True),
    Stage("aiter", "AITER needs hipcc, ninja and its sources; vLLM's ROCm image has them"),
    Stage("kernels", "report it; until then use --backend upstream, or --set env.VREPRO_OPS=torch"),
    Stage("miniature", "its server.log is in the file", needs_gpu=False),
)


class StageReport(Record):
    finding: HealthCheck
    result: Result | None = None
    logs: dict[str, list[str]] = {}
    """The end of each."""


def stages_named(names: Sequence[str]) -> list[Stage]:
    known = [stage.profile for stage in STAGES]
    if unknown := next((name for name in names if name not in known), None):
        raise InputError(f"--only: there is no stage '{unknown}'; {suggestion(unknown, known)}")
    return [stage for stage in STAGES if not names or stage.profile in names]


def plan_stage(stage: Stage, gpus: int, cluster: Cluster, **options: Unpack[Options]) -> Plan:
    file = load_scenario(str(shipped_scenarios() / "doctor" / "stages.yaml"))
    settings = [f"needs.gpus={gpus if stage.takes_all_gpus else min(gpus, 1)}", *options.get("settings", ())]
    return plan_run(file, cluster, **options | {"profile": stage.profile, "settings": settings})


def _finding(stage: Stage, result: Result, logs: dict[str, list[str]]) -> HealthCheck:
    check, last_line = stage.profile, (logs.get("step-check.log") or [""])[-1]
    if any(step.metrics.get("exit_code") == ExitCode.UNTESTABLE for step in result.steps):
        return HealthCheck(check=check, level="skipped", says=last_line)
    if result.failure:
        return HealthCheck(check=check, level="error", says=result.failure.title, fix=stage.fix)
    if result.metrics.boot_seconds is None:
        return HealthCheck(check=check, says=f"{last_line} ({result.seconds:.0f} s)")
    hardware, graphs = result.hardware, result.metrics.graphs_captured or 0
    where = (
        f"{hardware.device}, described as an {hardware.described}," if hardware.described else hardware.device
    )
    says = f"vLLM {result.build.version} served on {where} with {graphs} graphs ({result.seconds:.0f} s)"
    if hardware.gpus and not graphs:
        return HealthCheck(check=check, level="error", says=says, fix=stage.fix)
    return HealthCheck(check=check, says=says)


def run_stages(
    stages: Sequence[Stage],
    cluster: Cluster,
    node: Node,
    store: Path,
    progress: Progress,
    cancel: threading.Event,
    **options: Unpack[Options],
) -> Iterator[StageReport]:
    """Each stage is a job of its own, so that one that crashes or hangs takes no other with it."""
    failed = None
    for stage in stages:
        if failed or cancel.is_set() or (stage.needs_gpu and not node.gpus.count):
            why = f"{failed} failed" if failed else "stopped" if cancel.is_set() else "it needs a GPU"
            yield StageReport(finding=HealthCheck(check=stage.profile, level="skipped", says=why))
            continue
        plan = plan_stage(stage, node.gpus.count, cluster, **options)
        job = Job(cluster, plan, RunFolder(store, plan.scenario, plan.profile), progress)
        result = job.settle(partial(job.run, [node.name], cancel), cancel)
        logs = {
            path.name: path.read_text(errors="replace").splitlines()[-_LINES_OF_A_LOG:]
            for path in (*job.folder.path.glob("*.log"), *job.folder.path.glob("stacks.txt"))
        }
        finding = _finding(stage, result, logs)
        failed = stage.profile if stage.is_required and finding.level == "error" else None
        yield StageReport(finding=finding, result=result, logs=logs)
