"""The quick checks before each run, and the closer look at GPUs whose last run ended in a fault."""

import asyncio
import contextlib
import platform
import time
from pathlib import Path

from vrepro.errors import UnfitNodeError
from vrepro.gpus import gpu_memory, render_nodes
from vrepro.node.health import checks
from vrepro.node.health.checks import HealthCheck
from vrepro.node.health.hardware import GpuAllocation
from vrepro.node.job.channel import Channel
from vrepro.node.job.step_context import exit_code_of
from vrepro.node.server.launch import JIT_CACHES, Launch
from vrepro.paths import cache_root
from vrepro.records import Failure, Phase
from vrepro.scenario import Scenario

_SECONDS_TO_FREE = 60  # the driver takes a while to take back a dead process's memory
_SECONDS_TO_ANSWER = 120
_LEAVES_GPUS_IN_DOUBT = ("gpu_memory_fault", "gpu_hang", "gpu_error", "collective_failure", "stall")
_ASK_EACH_GPU = """\
import torch
assert torch.cuda.device_count(), "torch finds no GPU"
for index in range(torch.cuda.device_count()):
    assert torch.ones(1024, device=f"cuda:{index}").sum().item() == 1024, f"GPU {index} adds wrongly"
"""


def _require(*findings: HealthCheck) -> None:
    if errors := [finding for finding in findings if finding.level == "error"]:
        lines = [f"{error.says}; {error.fix}" for error in errors]
        raise UnfitNodeError("\n".join(lines))


def doubted_gpus() -> Path:
    """Holds an empty file for each; on the node, so that every client sees them."""
    return cache_root() / "doubted-gpus" / platform.node()


def note_outcome(failure: Failure | None, allocation: GpuAllocation) -> None:
    if failure and failure.kind in _LEAVES_GPUS_IN_DOUBT and allocation.ids:
        with contextlib.suppress(OSError):
            doubted_gpus().mkdir(parents=True, exist_ok=True)
            for name in allocation.ids:
                (doubted_gpus() / name).touch()


async def check_node(scenario: Scenario, allocation: GpuAllocation, scratch: Path, channel: Channel) -> None:
    _require(
        checks.writable("cache", cache_root(), "VREPRO_CACHE"),
        checks.writable("temporary files", scratch, "TMPDIR"),
        checks.shared_memory(scenario),
    )
    if allocation.on_amd:
        _require(checks.device_files(render_nodes(allocation.ids).values()))
    deadline, announced = time.monotonic() + _SECONDS_TO_FREE, False
    while allocation.ids:
        finding = checks.free_gpu_memory(gpu_memory(allocation.gpus.vendor, allocation.ids), scenario)
        if finding.level != "error" or time.monotonic() > deadline:
            return _require(finding)
        if not announced:
            channel.phase(Phase.CHECKS, f"waiting: {finding.says}")
        announced = True
        await asyncio.sleep(1)
    return None


async def check_launch(launch: Launch, allocation: GpuAllocation, channel: Channel) -> list[str]:
    """Returns warnings."""
    _require(*(checks.writable("JIT cache", Path(launch.env[name]), name) for name in JIT_CACHES))
    doubts = [checks.build_locks(checks.build_folders(launch.env)), checks.stacks()] if allocation.ids else []
    if doubted := [doubted_gpus() / name for name in allocation.ids if (doubted_gpus() / name).exists()]:
        channel.phase(Phase.CHECKS, "asking the GPUs, whose last run ended in a fault")
        await _ask_gpus(launch)
        for path in doubted:
            path.unlink(missing_ok=True)
    return [f"{doubt.says}; {doubt.fix}" for doubt in doubts if doubt.fix]


async def _ask_gpus(launch: Launch) -> None:
    output, exit_code = bytearray(), None
    command = [str(launch.build.python), "-c", _ASK_EACH_GPU]
    with (
        launch.start(command, output.extend, launch.env, launch.scratch) as tree,
        contextlib.suppress(TimeoutError),
    ):
        exit_code = await asyncio.wait_for(exit_code_of(tree), _SECONDS_TO_ANSWER)
    if exit_code != 0:
        said = (
            output.decode(errors="replace").strip().rpartition("\n")[2] if exit_code else "no answer in time"
        )
        says = f"its GPUs have not worked since a fault ({said[:200]})"
        _require(
            HealthCheck(check="GPUs", level="error", says=says, fix="ask its administrator to reset them")
        )
