"""The described GPU's memory: an account of large tensors, backed by pages that cost nothing until used."""

import contextlib
import ctypes
import functools
import math
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import torch

from vrepro_backends.gpus import GIB, described_gpu

COUNTED_FROM_BYTES = 1 << 20
# malloc recycles smaller blocks, which is quicker than fresh pages, and maps larger ones itself.
_MAPPED_FROM_BYTES = 32 << 20
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Ledger:
    def __init__(self) -> None:
        self.allocated = 0
        self.peak = 0

    def charge(self, size: int) -> None:
        free, total = self.free_and_total()
        if size > free:
            raise torch.OutOfMemoryError(
                f"Described GPU out of memory. Tried to allocate {size / GIB:.2f} GiB; "
                f"{free / GIB:.2f} GiB of {total / GIB:.2f} GiB is free."
            )
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def release(self, size: int) -> None:
        self.allocated -= size

    # The rest have the signatures of torch.accelerator's functions.

    def free_and_total(self, device: Any = None) -> tuple[int, int]:
        total = described_gpu().memory_bytes
        return total - self.allocated, total

    def in_use(self, device: Any = None) -> int:
        return self.allocated

    def most_in_use(self, device: Any = None) -> int:
        return self.peak

    def reset_peak(self, device: Any = None) -> None:
        self.peak = self.allocated

    def statistics(self, device: Any = None) -> dict[str, int]:
        return {"allocated_bytes.all.current": self.allocated, "allocated_bytes.all.peak": self.peak}


ledger = Ledger()


def keep_freed_memory() -> None:
    """Have glibc recycle temporaries. Faulting their pages in anew can cost more than the arithmetic."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES)
        set_option(_M_TRIM_THRESHOLD, 4 * _MAPPED_FROM_BYTES)


def _untouched_pages(size: int) -> torch.Tensor:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    if size <= GIB:  # an activation, which will be written whole
        with contextlib.suppress(OSError):  # not every kernel has huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def counted(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap `torch.empty` or `torch.zeros`, by which vLLM makes its weights, workspaces and KV cache."""

    @functools.wraps(allocate)
    def allocate_counted(*sizes: Any, **options: Any) -> torch.Tensor:
        shape = options.get("size", sizes[0] if len(sizes) == 1 and hasattr(sizes[0], "__len__") else sizes)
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
            tensor.set_(_untouched_pages(size).untyped_storage(), 0, tuple(shape))
        weakref.finalize(tensor.untyped_storage(), ledger.release, size)
        return tensor

    return allocate_counted
