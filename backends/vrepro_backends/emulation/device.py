"""What torch says about the described GPU. Nothing here moves a tensor."""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch

from vrepro_backends.gpus import GPUS_IN_NODE, described_gpu
from vrepro_backends.patching import PatchSet

from .ledger import ledger

PROPERTIES = PatchSet()
RUNTIME = PatchSet()
IN_VLLM = PatchSet()


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Finished(contextlib.nullcontext):
    """A stream or an event. Work on a CPU is done when its call returns, so nothing is ever pending."""

    device = torch.device("cpu")
    cuda_stream = stream_id = 0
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


_ANSWERS: dict[str, object] = {
    "get_device_properties": _properties,
    "get_device_capability": lambda device=None: described_gpu().capability,
    "get_device_name": lambda device=None: described_gpu().market_name,
    "is_current_stream_capturing": lambda: False,
}
# Under both of torch's names for them, `torch.cuda` and `torch.accelerator`.
_STREAMS_AND_MEMORY: dict[str, object] = {
    **dict.fromkeys(("current_stream", "default_stream", "stream", "device_index"), Finished),
    "memory_allocated": ledger.in_use,
    "memory_reserved": ledger.in_use,
    "max_memory_allocated": ledger.most_in_use,
    "memory_stats": ledger.statistics,
    "reset_peak_memory_stats": ledger.reset_peak,
    "get_memory_info": ledger.free_and_total,
    "mem_get_info": ledger.free_and_total,
    "current_device_index": lambda: 0,
    **{
        name: lambda *args, **kwargs: None  # one each, since Dynamo tells them apart by identity
        for name in ("synchronize", "empty_cache", "set_stream", "set_device", "set_device_index")
    },
}
_OTHERS: dict[str, object] = {
    **dict.fromkeys(("Stream", "Event", "cuda.Stream", "cuda.Event"), Finished),
    "accelerator.device_count": lambda: GPUS_IN_NODE,
    "Tensor.record_stream": _nothing,
    "Tensor.pin_memory": lambda tensor, device=None: tensor,
}
_RUNTIME_REASON = "the worker uses streams and reads the GPU's memory."

for _name, _value in _ANSWERS.items():
    PROPERTIES.replace("torch", f"cuda.{_name}", "vLLM asks for the GPU's architecture and compute units.")(
        _value
    )
for _name, _value in _STREAMS_AND_MEMORY.items():
    for _namespace in ("cuda", "accelerator"):
        RUNTIME.replace("torch", f"{_namespace}.{_name}", _RUNTIME_REASON, optional=True)(_value)
for _name, _value in _OTHERS.items():
    RUNTIME.replace("torch", _name, _RUNTIME_REASON)(_value)

# vLLM's own function relies on its wrapper of `set_stream`, which is replaced above.
IN_VLLM.replace("vllm.utils.torch_utils", "current_stream", "all work is done when its call returns.")(
    Finished
)


@IN_VLLM.replace(
    "vllm.v1.worker.gpu_worker",
    "Worker._scoped_allocator_max_split",
    "it tunes the GPU's allocator.",
    optional=True,
)
def no_context(*args: Any, **kwargs: Any) -> contextlib.nullcontext:
    return contextlib.nullcontext()


@IN_VLLM.replace(
    "vllm.v1.worker.gpu.buffer_utils", "UvaBuffer.__init__", "it maps pinned memory into the GPU."
)
def share_buffer(buffer: Any, size: Any, dtype: torch.dtype) -> None:
    buffer.cpu = torch.zeros(size, dtype=dtype, device="cpu")
    buffer.np = buffer.cpu.numpy()
    setattr(buffer, "_uva" if hasattr(type(buffer), "uva") else "uva", buffer.cpu)
