"""Charges large tensors to the described GPU, and keeps the host's own memory use low."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import torch

from vrepro_backends.emulation.device.memory import charge, untouched_pages
from vrepro_backends.emulation.device.placement import mark_pinned
from vrepro_backends.emulation.device.streams import is_current_stream_capturing
from vrepro_backends.emulation.tracing import is_tracing
from vrepro_backends.gpus import GIB

COUNTED_FROM_BYTES = 1 << 20
# malloc recycles smaller blocks, which is quicker than fresh pages, and maps larger ones itself.
_MAPPED_FROM_BYTES = 32 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc recycle temporaries. Faulting their pages in anew can cost more than the arithmetic."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES)
        set_option(_M_TRIM_THRESHOLD, 4 * _MAPPED_FROM_BYTES)


def counted(allocate: Callable[..., torch.Tensor], *sizes: Any, **options: Any) -> torch.Tensor:
    """For `torch.empty` and `torch.zeros`, by which vLLM makes its weights, workspaces and KV cache."""
    shape = options.get("size", sizes[0] if len(sizes) == 1 and hasattr(sizes[0], "__len__") else sizes)
    # A tracer allocates nothing, and reading a symbolic size would make it a constant.
    # A graph must see the op, to zero the tensor again at each replay.
    if is_tracing() or is_current_stream_capturing() or any(isinstance(side, torch.SymInt) for side in shape):
        return allocate(*sizes, **options)
    dtype = options.get("dtype") or torch.get_default_dtype()
    # A Python type such as `bool` is a dtype too; it is rare enough to go uncounted.
    size = int(math.prod(shape)) * dtype.itemsize if isinstance(dtype, torch.dtype) else 0
    is_plain = options.keys() <= {"size", "dtype", "device", "requires_grad", "pin_memory"}
    if (
        size < COUNTED_FROM_BYTES
        or not is_plain
        or str(options.get("device") or torch.get_default_device()) == "meta"
    ):
        return allocate(*sizes, **options)
    if size < _MAPPED_FROM_BYTES:
        tensor = allocate(*sizes, **options)
    else:
        tensor = allocate(0, dtype=dtype, device="cpu").set_(
            untouched_pages(size, huge=size <= GIB), 0, tuple(shape), ()
        )
    if options.get("pin_memory"):
        return mark_pinned(tensor)
    charge(tensor.untyped_storage())
    return tensor


def resize_(resize: Callable[..., torch.Tensor], tensor: torch.Tensor, *sizes: Any, **options: Any) -> Any:
    """torch cannot grow mapped pages, so the tensor moves to new ones, and the old count as freed."""
    storage, shape = tensor.untyped_storage(), sizes[0] if sizes and hasattr(sizes[0], "__len__") else sizes
    items = tensor.storage_offset() + math.prod(shape)
    if (
        storage.nbytes() >= _MAPPED_FROM_BYTES
        and not storage.resizable()
        and items * tensor.itemsize > storage.nbytes()
    ):
        larger = torch.empty(items, dtype=tensor.dtype, device="cpu").untyped_storage()
        ctypes.memmove(larger.data_ptr(), storage.data_ptr(), storage.nbytes())
        vars(storage)["is_freed"] = True
        return tensor.set_(larger, tensor.storage_offset(), tuple(shape), ())
    return resize(tensor, *sizes, **options)
