"""Stands in for AMD's management library: reports one node of described GPUs."""

import enum

from vrepro_backends.emulation.config import described_gpu
from vrepro_backends.gpus import GPUS_IN_NODE

_XGMI_LINK = 2


class AmdSmiException(Exception):
    pass


class AmdSmiMemoryType(enum.Enum):
    VRAM = 0


def amdsmi_init() -> None:
    """There is no driver to open."""


def amdsmi_shut_down() -> None:
    """There is no driver to close."""


def amdsmi_get_processor_handles() -> list[int]:
    return list(range(GPUS_IN_NODE))


def amdsmi_get_gpu_asic_info(handle: int) -> dict[str, str]:
    gpu = described_gpu()
    return {
        "market_name": gpu.market_name,
        "device_id": gpu.pci_device_id,
        "target_graphics_version": gpu.architecture,
    }


def amdsmi_get_gpu_device_uuid(handle: int) -> str:
    return f"described-{described_gpu().name}-{handle}"


def amdsmi_get_gpu_memory_total(handle: int, memory_type: AmdSmiMemoryType) -> int:
    return described_gpu().memory_bytes


def amdsmi_topo_get_link_type(handle: int, peer: int) -> dict[str, int]:
    return {"hops": 1, "type": _XGMI_LINK}


def amdsmi_topo_get_numa_node_number(handle: int) -> int:
    return 0
