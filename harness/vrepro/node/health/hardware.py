"""The GPUs that a job was granted, and how the result describes them."""

import contextlib
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from vrepro.errors import UnfitNodeError
from vrepro.gpus import BEFORE_GRANT, CUDA, HIP, KFD, Gpus, visibility, visible_gpus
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
        """On AMD only HIP's variable is set, and the ids are those of a machine that hides no GPU."""
        if not self.ids:
            return {"HIP_VISIBLE_DEVICES": ",".join(self.declared), "CUDA_VISIBLE_DEVICES": ""}
        return {"HIP_VISIBLE_DEVICES" if self.on_amd else "CUDA_VISIBLE_DEVICES": ",".join(self.ids)}


def _granted_places(count: int) -> list[int]:
    """Where the GPUs that Ray granted stand in the node's list of visible ones.

    Ray writes its grant to HIP's variable if it can import `amdsmi`, and else to CUDA's. It writes entries of
    the list that the variable held before, or places if the variable was unset.
    """
    if not BEFORE_GRANT.keys() <= os.environ.keys():  # This is no Ray job.
        return list(range(count))
    before = visibility()
    for name in sorted((HIP, CUDA), key=lambda name: os.environ.get(name) == before.get(name)):
        if name in os.environ and len(granted := os.environ[name].split(",")) == count:
            with contextlib.suppress(ValueError):
                return sorted(map(before[name].split(",").index if name in before else int, granted))
    raise UnfitNodeError(
        f"Ray did not say which {count} GPUs it granted, in {HIP} or {CUDA}; upgrade its Ray"
    )


def allocate_gpus(scenario: Scenario) -> GpuAllocation:
    needs = scenario.needs
    if not needs.gpus:
        return GpuAllocation(Gpus(), described=scenario.describe)
    (gpus, visible), places = visible_gpus(), _granted_places(needs.gpus)
    # With a driver, missing GPUs are a broken node, which must not pass on a described one.
    if BEFORE_GRANT.keys() <= os.environ.keys() and scenario.describe and not (gpus.vendor or KFD.exists()):
        return GpuAllocation(Gpus(), described=scenario.describe, declared=tuple(map(str, places)))
    if gpus.count <= places[-1] or (needs.accelerator and gpus.name not in needs.accelerator):
        raise UnfitNodeError(
            f"Ray granted {needs.gpus} GPUs, but this job finds {gpus} on {platform.node()}; "
            "check the node's Ray resources, and that /dev/kfd and /dev/dri may be opened"
        )
    ids = sorted((visible[place] for place in places), key=lambda name: (len(name), name))
    described = None if gpus.vendor == "amd" else scenario.describe
    return GpuAllocation(Gpus(needs.gpus, gpus.vendor, gpus.name), tuple(ids), described)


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
