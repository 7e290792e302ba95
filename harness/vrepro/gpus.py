"""The GPUs that vrepro knows by name, and those that this machine really has."""

import contextlib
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


@dataclass(frozen=True)
class Gpus:
    """The GPUs of one machine, all taken to be of one model."""

    count: int = 0
    vendor: Literal["amd", "nvidia"] | None = None
    name: str | None = None

    def __str__(self) -> str:
        return f"{self.count}×{self.name or 'GPU'}" if self.count else "no GPU"


def amd_gpu_properties(nodes: Path | None = None) -> list[dict[str, int]]:
    """What the kernel driver says of each AMD GPU, in HIP's order."""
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


def _nvidia_names() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return done.stdout.strip().splitlines() if done.returncode == 0 else []


def _visible(count: int, variable: str) -> int:
    chosen = os.environ.get(variable)
    return count if chosen is None else min(count, len([part for part in chosen.split(",") if part]))


def local_gpus() -> Gpus:
    if os.access("/dev/kfd", os.R_OK | os.W_OK) and (cards := amd_gpu_properties()):
        device_id = cards[0].get("device_id", 0)
        names = {accelerator.device_id: name for name, accelerator in ACCELERATORS.items()}
        name = names.get(device_id, f"AMD GPU {device_id:#x}")
        return Gpus(_visible(len(cards), "HIP_VISIBLE_DEVICES"), "amd", name)
    if nvidia := _nvidia_names():
        return Gpus(_visible(len(nvidia), "CUDA_VISIBLE_DEVICES"), "nvidia", nvidia[0])
    return Gpus()


def render_nodes(ids: Sequence[str]) -> dict[str, str]:
    """The name under /dev/dri of each of these AMD GPUs."""
    cards = amd_gpu_properties()
    return {name: f"renderD{cards[int(name)]['drm_render_minor']}" for name in ids}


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
