"""The described GPU's memory: an account of its tensors, backed by pages that cost nothing until used."""

import contextlib
import mmap
from typing import Any

import torch

from vrepro_backends.gpus import GIB, described_gpu

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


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


def untouched_pages(size: int, *, huge: bool) -> torch.UntypedStorage:
    """Zeros. Huge pages suit what will be written whole, and waste memory on what is only dabbed at."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with contextlib.suppress(OSError):  # not every kernel has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
