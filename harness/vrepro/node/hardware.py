"""The GPUs that a job was granted, and how the result describes them."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from vrepro.errors import UnfitNodeError
from vrepro.gpus import KFD, Gpus, local_gpus
from vrepro.records import Hardware
from vrepro.scenario import Scenario

_DESCRIBED = "The AMD GPU was only described: ROCm, RCCL and the hardware are untested."
_DECLARED = "Ray granted GPUs that this node declares but does not have."
_CHECK_OFF = "The memory check was off, so a kernel's stray load or store went unseen."
_CHECK_NEEDS_CPU = "The memory check runs only on a CPU; here a stray access shows only if the GPU faults."


@dataclass(frozen=True)
class GpuAllocation:
    gpus: Gpus
    ids: tuple[str, ...] = ()
    described: str | None = None
    declared: tuple[str, ...] = ()
    """Ids that Ray granted on a machine that has no GPU."""

    @property
    def on_amd(self) -> bool:
        return self.gpus.vendor == "amd"

    @property
    def variables(self) -> dict[str, str]:
        """On AMD only HIP's variable is set: ROCm applies CUDA's on top, and would narrow the list twice."""
        if not self.ids:
            return {"HIP_VISIBLE_DEVICES": ",".join(self.declared), "CUDA_VISIBLE_DEVICES": ""}
        return {"HIP_VISIBLE_DEVICES" if self.on_amd else "CUDA_VISIBLE_DEVICES": ",".join(self.ids)}


def allocate_gpus(scenario: Scenario) -> GpuAllocation:
    needs = scenario.needs
    if not needs.gpus:
        return GpuAllocation(Gpus(), described=scenario.describe)
    gpus = local_gpus()
    visible = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = visible.split(",") if visible else [str(index) for index in range(gpus.count)]
    ids.sort(key=lambda name: (len(name), name))  # Ray hands them out shuffled
    # With a driver, missing GPUs are a broken node, which must not pass on a described one.
    if visible and scenario.describe and not gpus.vendor and not KFD.exists():
        return GpuAllocation(Gpus(), described=scenario.describe, declared=tuple(ids))
    if gpus.count < needs.gpus or (needs.accelerator and gpus.name not in needs.accelerator):
        raise UnfitNodeError(
            f"Ray granted {needs.gpus} GPUs, but this job finds {gpus} on {platform.node()}; "
            "check the node's Ray resources, and that /dev/kfd and /dev/dri may be opened"
        )
    described = None if gpus.vendor == "amd" else scenario.describe
    return GpuAllocation(Gpus(needs.gpus, gpus.vendor, gpus.name), tuple(ids[: needs.gpus]), described)


def _cpu_name() -> str:
    match = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else platform.machine()


def hardware_of(allocation: GpuAllocation, *, memory_check: bool = True) -> Hardware:
    notes = {
        _DESCRIBED: allocation.described,
        _DECLARED: allocation.declared,
        _CHECK_OFF: allocation.described and not allocation.ids and not memory_check,
        _CHECK_NEEDS_CPU: allocation.described and allocation.ids,
    }
    return Hardware(
        gpu="described" if allocation.described else "real" if allocation.ids else "none",
        described=allocation.described,
        device=allocation.gpus.name or "cpu",
        gpus=len(allocation.ids),
        gpu_ids=list(allocation.ids or allocation.declared),
        cpu=_cpu_name(),
        cores=len(os.sched_getaffinity(0)),
        node=platform.node(),
        unchecked=[note for note, applies in notes.items() if applies],
    )
