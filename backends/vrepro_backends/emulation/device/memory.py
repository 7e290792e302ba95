"""The GPU's memory: an account of its tensors, backed by pages that cost nothing until they are used."""

import contextlib
import itertools
import mmap
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from vrepro_backends.gpus import GIB

from ..config import described_gpu

Handle = tuple[
    int, int, int, Any
]  # of the sleep-mode allocator: a device, a size, an address and its mapping
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
address_of = vars(torch._C.StorageBase)["data_ptr"]


@dataclass
class Ledger:
    allocated: int = 0
    peak: int = 0
    sizes: dict[int, int] = field(default_factory=dict)
    """Of the allocations that hold memory, by address. One that sleeps holds none."""

    def map(self, address: int, size: int) -> None:
        free, total = mem_get_info()
        if size > free:
            raise torch.OutOfMemoryError(
                f"HIP out of memory. Tried to allocate {size / GIB:.2f} GiB. The described GPU has a total "
                f"capacity of {total / GIB:.2f} GiB of which {free / GIB:.2f} GiB is free."
            )
        self.sizes[address] = size
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def unmap(self, address: int) -> None:
        self.allocated -= self.sizes.pop(address, 0)


ledger = Ledger()


class CUDAPluggableAllocator:
    """The sleep-mode allocator is the only one. It tells vLLM of each allocation and of each release."""

    on_malloc: Callable[[Handle], None]
    on_free: Callable[[int], Handle]

    def __init__(self, *library_and_functions: Any) -> None:
        self._allocator = self

    def allocator(self) -> "CUDAPluggableAllocator":
        return self


class MemPool:
    _numbers = itertools.count(1)

    def __init__(self, allocator: CUDAPluggableAllocator | None = None, **options: Any) -> None:
        self.id, self.allocator = (0, next(self._numbers)), allocator
        self.sizes: dict[int, int] = {}

    def snapshot(self) -> list[dict[str, Any]]:
        """Each tensor has a segment of its own, which goes when it is freed."""
        blocks = [
            {"address": at, "size": size, "state": "active_allocated"} for at, size in self.sizes.items()
        ]
        return [
            one | {"total_size": one["size"], "allocated_size": one["size"], "blocks": [one]}
            for one in blocks
        ]


_pools: list[MemPool] = []


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: Any = None) -> Iterator[None]:
    _pools.append(pool)
    try:
        yield
    finally:
        _pools.pop()


def charge(storage: torch.UntypedStorage) -> None:
    """Count the storage against the GPU's memory until it is freed."""
    address, size, pool = address_of(storage), storage.nbytes(), _pools[-1] if _pools else None
    ledger.map(address, size)
    if pool:
        pool.sizes[address] = size
    if pool and pool.allocator:
        CUDAPluggableAllocator.on_malloc((0, size, address, address))
    weakref.finalize(storage, _free, address, pool).atexit = False


def _free(address: int, pool: MemPool | None) -> None:
    ledger.unmap(address)
    if pool:
        del pool.sizes[address]
    if pool and pool.allocator:
        CUDAPluggableAllocator.on_free(address)


def owner_of(storage: torch.UntypedStorage) -> weakref.ref:
    return vars(storage).get("lender") or weakref.ref(storage)


def borrowed(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """A second tensor over the same memory, which does not keep that alive."""
    owned, device = tensor.untyped_storage(), device or tensor.device
    storage = torch._C._construct_storage_from_data_pointer(owned.data_ptr(), device, owned.nbytes())
    vars(storage).update(vars(owned), lender=owner_of(owned))
    view = torch.empty(0, dtype=tensor.dtype, device=device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def untouched_pages(size: int, *, huge: bool) -> torch.UntypedStorage:
    """Zeros. Huge pages suit what will be written whole, and waste memory on what is only dabbed at."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with contextlib.suppress(OSError):  # not every kernel has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def mem_get_info(device: Any = None) -> tuple[int, int]:
    total = described_gpu().memory_bytes
    return total - ledger.allocated, total


def memory_allocated(device: Any = None) -> int:
    return ledger.allocated


def max_memory_allocated(device: Any = None) -> int:
    return ledger.peak


def reset_peak_memory_stats(device: Any = None) -> None:
    ledger.peak = ledger.allocated


def memory_stats(device: Any = None) -> dict[str, int]:
    return {"allocated_bytes.all.current": ledger.allocated, "allocated_bytes.all.peak": ledger.peak}


def _snapshot(device: Any = None) -> dict[str, Any]:
    return {"segments": []}


def empty_cache() -> None:
    """Nothing is cached."""


get_memory_info, memory_reserved, empty_host_cache = mem_get_info, memory_allocated, empty_cache
