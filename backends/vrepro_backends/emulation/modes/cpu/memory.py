"""Charges large tensors to the described GPU, and keeps the host's own memory use low."""

import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import _device_constructors

from vrepro_backends.emulation.ledger import ledger, untouched_pages
from vrepro_backends.emulation.tracing import is_tracing
from vrepro_backends.gpus import GIB
from vrepro_backends.patching import PatchSet

PATCHES = PatchSet()
COUNTED_FROM_BYTES = 1 << 20
# malloc recycles smaller blocks, which is quicker than fresh pages, and maps larger ones itself.
_MAPPED_FROM_BYTES = 32 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc recycle temporaries. Faulting their pages in anew can cost more than the arithmetic."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES)
        set_option(_M_TRIM_THRESHOLD, 4 * _MAPPED_FROM_BYTES)


@PATCHES.wrap("torch", "empty", "KV sizing must see workspaces that no host could hold.")
@PATCHES.wrap("torch", "zeros", "the KV cache is larger than the host's memory.")
def counted(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap `torch.empty` or `torch.zeros`, by which vLLM makes its weights, workspaces and KV cache."""
    # torch lists, once, the functions that `with torch.device(...)` applies to. It must list its own.
    _device_constructors()

    @functools.wraps(allocate)
    def allocate_counted(*sizes: Any, **options: Any) -> torch.Tensor:
        shape = options.get("size", sizes[0] if len(sizes) == 1 and hasattr(sizes[0], "__len__") else sizes)
        # A tracer allocates nothing, and reading a symbolic size would make it a constant.
        if is_tracing() or any(isinstance(side, torch.SymInt) for side in shape):
            return allocate(*sizes, **options)
        dtype = options.get("dtype") or torch.get_default_dtype()
        # A Python type such as `bool` is a dtype too; it is rare enough to go uncounted.
        size = int(math.prod(shape)) * dtype.itemsize if isinstance(dtype, torch.dtype) else 0
        options.pop("pin_memory", None)
        if size < COUNTED_FROM_BYTES or not options.keys() <= {"size", "dtype", "device", "requires_grad"}:
            return allocate(*sizes, **options)
        if torch.device(options.get("device") or torch.get_default_device()).type != "cpu":
            return allocate(*sizes, **options)
        ledger.charge(size)
        if size < _MAPPED_FROM_BYTES:
            tensor = allocate(*sizes, **options)
        else:
            tensor = allocate(0, dtype=dtype, device="cpu")
            tensor.set_(untouched_pages(size, huge=size <= GIB), 0, tuple(shape))
        weakref.finalize(tensor.untyped_storage(), ledger.release, size)
        return tensor

    return allocate_counted
