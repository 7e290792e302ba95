"""The GPUs that vrepro knows by name, and those that this machine really has."""

import contextlib
import itertools
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vrepro_backends.gpus import GPUS

KFD = Path("/sys/class/kfd")
_KFD_NODES = KFD / "kfd/topology/nodes"
_DRM = Path("/sys/class/drm")
_DEV = Path("/dev")
_SIMDS_IN_COMPUTE_UNIT = 4

HIP, CUDA, ROCR = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
VISIBILITY_VARIABLES = (HIP, CUDA, ROCR)
BEFORE_GRANT = {f"VREPRO_NODE_{name}": f"${name}" for name in (HIP, CUDA)}
"""For a job's environment. Ray expands these before it writes its grant over one of the two variables."""


@dataclass(frozen=True)
class Accelerator:
    device_id: int
    ray_type: str


ACCELERATORS = {
    "MI210": Accelerator(0x740F, "AMD-Instinct-MI210"),
    "MI250X": Accelerator(0x7408, "AMD-Instinct-MI250X"),
    "MI250": Accelerator(0x740C, "AMD-Instinct-MI250X-MI250"),
    "MI300A": Accelerator(0x74A0, "AMD-Instinct-MI300A"),
    **{
        name: Accelerator(int(gpu.pci_device_id, 16), f"AMD-Instinct-{name}-OAM")
        for name, gpu in GPUS.items()
    },
}
# Virtual functions, which cloud machines have, and variants that are sold under the same name.
_OTHER_DEVICE_IDS = {
    "MI210": (0x7410,),
    "MI300X": (0x74A9, 0x74B5, 0x74BD),
    "MI308X": (0x74A8, 0x74B6, 0x74BC),
    "MI325X": (0x74B9,),
    "MI350X": (0x75B0,),
    "MI355X": (0x75B3,),
}


def is_amd(name: str) -> bool:
    """Also true of a partition, and of a model that vrepro does not know."""
    return name.startswith(("AMD", *ACCELERATORS))


@dataclass(frozen=True)
class Gpus:
    """The GPUs of one machine, all taken to be of one model."""

    count: int = 0
    vendor: Literal["amd", "nvidia"] | None = None
    name: str | None = None

    def __str__(self) -> str:
        return f"{self.count}×{self.name or 'GPU'}" if self.count else "no GPU"


def amd_gpu_properties(nodes: Path | None = None) -> list[dict[str, int]]:
    """What the kernel driver says of each AMD GPU, in the order of its topology."""
    found = []
    for path in sorted((nodes or _KFD_NODES).glob("*/properties"), key=lambda path: int(path.parent.name)):
        try:
            words = path.read_text().split()
        except OSError:  # a container may not read the GPUs that it was not given
            continue
        properties = dict(zip(words[::2], map(int, words[1::2]), strict=False))
        if properties.get("simd_count"):
            found.append(properties)
    return found


def render_node(card: dict[str, int]) -> str:
    return f"renderD{card['drm_render_minor']}"


def usable_amd_gpus() -> list[dict[str, int]]:
    """As ROCm numbers them: it leaves out a GPU whose render node is missing, as in a rootless container."""
    return [card for card in amd_gpu_properties() if (_DEV / "dri" / render_node(card)).exists()]


def _nvidia_names() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return done.stdout.strip().splitlines() if done.returncode == 0 else []


def visibility() -> dict[str, str]:
    """The variables by which the user hid GPUs. In a job, those that its Ray was started with."""
    found = {
        name: os.environ.get(f"VREPRO_NODE_{name}", os.environ.get(name)) for name in VISIBILITY_VARIABLES
    }
    return {name: value for name, value in found.items() if value is not None and value != f"${name}"}


def _narrowed(ids: list[int], listed: str | None, cards: list[dict[str, int]]) -> list[int]:
    """A list holds places in `ids` or the starts of UUIDs, and ends at the first entry that names no GPU."""
    if listed is None:
        return ids
    kept = []
    for entry in listed.upper().replace(" ", "").split(","):
        if entry.startswith("GPU-"):
            named = [one for one in ids if f"GPU-{cards[one].get('unique_id', 0):016X}".startswith(entry)]
        else:
            named = ids[int(entry) : int(entry) + 1] if entry.isdecimal() else []
        if len(named) != 1:
            break
        kept += named
    return list(dict.fromkeys(kept))


def _amd_name(card: dict[str, int]) -> str:
    device_id = card.get("device_id", 0)
    for name, accelerator in ACCELERATORS.items():
        if device_id in (accelerator.device_id, *_OTHER_DEVICE_IDS.get(name, ())):
            # In modes such as CPX each partition is a GPU to ROCm, with the device id of the whole.
            units = card["simd_count"] // _SIMDS_IN_COMPUTE_UNIT
            is_partition = name in GPUS and 2 * units <= GPUS[name].compute_units
            return f"{name} partition of {units} CUs" if is_partition else name
    return f"AMD GPU {device_id:#x}"


def visible_gpus() -> tuple[Gpus, list[str]]:
    """The GPUs that the user has not hidden, and the id that each has when none is hidden."""
    listed = visibility()
    if os.access(_DEV / "kfd", os.R_OK | os.W_OK) and (cards := usable_amd_gpus()):
        # HIP numbers the GPUs that ROCR's list leaves, and reads CUDA's list only if it has none of its own.
        left = _narrowed(list(range(len(cards))), listed.get(ROCR), cards)
        left = _narrowed(left, listed.get(HIP, listed.get(CUDA)), cards)
        return Gpus(len(left), "amd", _amd_name(cards[left[0] if left else 0])), list(map(str, left))
    if nvidia := _nvidia_names():
        entries = listed[CUDA].split(",") if CUDA in listed else map(str, range(len(nvidia)))
        ids = list(itertools.takewhile(lambda entry: entry[:1].isalnum(), map(str.strip, entries)))
        return Gpus(min(len(ids), len(nvidia)), "nvidia", nvidia[0]), ids[: len(nvidia)]
    return Gpus(), []


def local_gpus() -> Gpus:
    return visible_gpus()[0]


def render_nodes(ids: Sequence[str]) -> dict[str, str]:
    """The name under /dev/dri of each of these AMD GPUs."""
    cards = usable_amd_gpus()
    return {name: render_node(cards[int(name)]) for name in ids}


@dataclass(frozen=True)
class GpuMemory:
    used_mib: int
    total_mib: int


def gpu_memory(vendor: str | None, ids: Sequence[str]) -> dict[str, GpuMemory]:
    """By GPU id; empty where it cannot be read."""
    with contextlib.suppress(OSError, ValueError, LookupError, subprocess.SubprocessError):
        if vendor == "amd":
            return {
                name: GpuMemory(
                    *(
                        int((_DRM / node / f"device/mem_info_vram_{part}").read_text()) >> 20
                        for part in ("used", "total")
                    )
                )
                for name, node in render_nodes(ids).items()
            }
        if ids:
            query = ["nvidia-smi", "--query-gpu=memory.used,memory.total", "--format=csv,noheader,nounits"]
            rows = subprocess.check_output(
                [*query, "--id=" + ",".join(ids)], text=True, timeout=5
            ).splitlines()
            return {name: GpuMemory(*map(int, row.split(","))) for name, row in zip(ids, rows, strict=True)}
    return {}
