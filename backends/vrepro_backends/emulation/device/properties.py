"""What torch says about the described GPU."""

from types import SimpleNamespace
from typing import Any

from ..config import described_gpu

WAVE = 64


def get_device_properties(device: Any = None) -> SimpleNamespace:
    gpu = described_gpu()
    return SimpleNamespace(
        name=gpu.market_name,
        gcnArchName=f"{gpu.architecture}:sramecc+:xnack-",
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=gpu.memory_bytes,
        multi_processor_count=gpu.compute_units,
        shared_memory_per_block=gpu.shared_memory_bytes,
        shared_memory_per_block_optin=gpu.shared_memory_bytes,
        warp_size=WAVE,
        is_integrated=False,
    )


def get_device_capability(device: Any = None) -> tuple[int, int]:
    return described_gpu().capability


def get_device_name(device: Any = None) -> str:
    return described_gpu().market_name
