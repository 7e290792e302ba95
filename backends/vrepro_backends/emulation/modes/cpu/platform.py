"""The platform that vLLM loads on a CPU."""

import torch

from vrepro_backends.emulation.platform import WithoutGpu, WithStandIns


class Platform(WithStandIns, WithoutGpu):
    """Tensors are on the CPU, and ranks talk over gloo."""

    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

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
