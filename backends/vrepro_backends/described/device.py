"""What torch says about the described GPU. It never moves a tensor: `device="cuda"` still fails."""

import contextlib
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from vrepro_backends.gpus import GPUS_IN_NODE, described_gpu

from .memory import ledger


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Finished(contextlib.nullcontext):
    """A stream or an event. Work on a CPU is done when its call returns, so nothing is ever pending."""

    device = torch.device("cpu")
    cuda_stream = 0
    record = wait = synchronize = wait_stream = wait_event = _nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def query(self) -> bool:
        return True

    def record_event(self, event: Any = None) -> "Finished":
        return event or Finished()


def _properties(device: Any = None) -> SimpleNamespace:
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
        warp_size=64,
        is_integrated=False,
    )


def describe_properties(_: ModuleType) -> None:
    torch.cuda.get_device_properties = _properties
    torch.cuda.get_device_capability = lambda device=None: described_gpu().capability
    torch.cuda.get_device_name = lambda device=None: described_gpu().market_name
    torch.cuda.is_current_stream_capturing = lambda: False


def describe_runtime(_: ModuleType) -> None:
    """Streams, events and memory figures, under both of torch's names for them."""
    functions = {
        "current_stream": Finished,
        "default_stream": Finished,
        "stream": Finished,
        "device_index": Finished,
        "memory_allocated": ledger.in_use,
        "memory_reserved": ledger.in_use,
        "max_memory_allocated": ledger.most_in_use,
        "memory_stats": ledger.statistics,
        "reset_peak_memory_stats": ledger.reset_peak,
        "get_memory_info": ledger.free_and_total,
        "mem_get_info": ledger.free_and_total,
        "current_device_index": lambda: 0,
    }
    for name in ("synchronize", "empty_cache", "set_stream", "set_device", "set_device_index"):
        functions[name] = lambda *args, **kwargs: None  # Dynamo tells these apart by identity
    for namespace in (torch.cuda, torch.accelerator):
        for name in functions.keys() & vars(namespace).keys():
            setattr(namespace, name, functions[name])
    torch.accelerator.device_count = lambda: GPUS_IN_NODE
    torch.Stream = torch.Event = torch.cuda.Stream = torch.cuda.Event = Finished
    torch.Tensor.record_stream = _nothing
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor
