"""The live allocations whose address has been taken. A kernel can come by a pointer in no other way."""

import bisect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .faults import summary

_storage_address = vars(torch._C.StorageBase)["data_ptr"]


@dataclass(frozen=True)
class Allocation:
    start: int
    size: int
    holds: str
    """The shape and type of the first tensor in it whose address was taken."""
    storage: weakref.ref

    @property
    def is_live(self) -> bool:
        """False once it is freed, and once `resize_` has moved it."""
        storage = self.storage()
        return storage is not None and _storage_address(storage) == self.start


_by_start: dict[int, Allocation] = {}
_starts: list[int] = []  # sorted


def _remember(storage: torch.UntypedStorage, tensor: torch.Tensor | None) -> None:
    start, size = _storage_address(storage), storage.nbytes()
    known = _by_start.get(start)
    if not start or (known and known.size >= size and known.is_live):
        return
    # Whatever was freed to make room for this one goes now, which keeps the list as short as the heap.
    first, stop = bisect.bisect_left(_starts, start), bisect.bisect_left(_starts, start + size)
    for covered in _starts[first:stop]:
        del _by_start[covered]
    _starts[first:stop] = [start]
    holds = f"({size},) uint8" if tensor is None else summary(tensor)
    _by_start[start] = Allocation(start, size, holds, weakref.ref(storage))


def containing(address: int) -> Allocation | None:
    """The allocation that `address` lies in, or at whose very end."""
    for place in range(bisect.bisect_right(_starts, address) - 1, -1, -1):
        allocation = _by_start[_starts[place]]
        if allocation.is_live and address <= allocation.start + allocation.size:
            return allocation
    return None


def lowest_address() -> int:
    return _starts[0] if _starts else 1 << 63


def remembering(data_ptr: Callable[[Any], int], owner: Any) -> int:
    address = data_ptr(owner)
    if address and isinstance(owner, torch.Tensor):
        _remember(owner.untyped_storage(), owner)
    elif address:
        _remember(owner, None)
    return address
