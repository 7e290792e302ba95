"""The platform that vLLM loads on a CPU."""

import re
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.emulation.config import config
from vrepro_backends.emulation.platform import WithoutGpu, WithStandIns

_GRAPH_SIZES = (1, 4, 16, 64)


class Platform(WithStandIns, WithoutGpu):
    """Tensors are on the CPU, and ranks talk over gloo."""

    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        """Each capture takes a CPU seconds, so by default there are few sizes, and more padding."""
        super().apply_config_platform_defaults(vllm_config)
        compilation = vllm_config.compilation_config
        is_chosen = any(
            value for name, value in vars(compilation).items() if re.search("capture.*size", name)
        )
        if config().graphs and not is_chosen:
            most = 2 * vllm_config.scheduler_config.max_num_seqs  # as by vLLM's own default
            sizes = compilation.cudagraph_capture_sizes = sorted({min(size, most) for size in _GRAPH_SIZES})
            events.deviation(f"Graphs were captured only for batches of {sizes} tokens.")

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return False

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """On a CPU, vLLM's NIXL connector would pin the worker to one core of each."""
        return []

    @classmethod
    def current_device(cls) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        return torch.cuda.graph_pool_handle()
