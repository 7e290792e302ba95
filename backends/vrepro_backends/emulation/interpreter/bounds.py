"""Keeps each access of a kernel inside the allocation that its pointer came from.

A pointer's `origin` is the address that it began as: an argument's, or one read from a table of pointers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..memory_check import allocations
from ..memory_check.faults import MemoryCheckError, fault, summary


class Extent(NamedTuple):
    start: int
    size: int
    describe: Callable[[], str]


class Bounds:
    """Those of one launch."""

    def __init__(self, kernel: str, launcher: object) -> None:
        self._kernel, self._launcher = kernel, launcher
        self._extents: dict[int, Extent] = {}

    def add_argument(self, name: str, tensor: Any) -> None:
        tensor = tensor if hasattr(tensor, "untyped_storage") else tensor.base  # from `triton.reinterpret`
        storage = tensor.untyped_storage()
        # An empty tensor is a null pointer, whatever it is a view of.
        start, size = (storage.data_ptr(), storage.nbytes()) if tensor.numel() else (0, 0)
        extent = Extent(start, size, lambda: f"`{name}`, a {summary(tensor)} tensor")
        self._extents.setdefault(tensor.data_ptr(), extent)

    def _extent(self, origin: int) -> Extent | None:
        if origin not in self._extents and (found := allocations.containing(origin)):
            self._extents[origin] = Extent(
                found.start, found.size, lambda: f"a {found.holds} tensor, reached through a stored pointer"
            )
        return self._extents.get(origin)

    def check(
        self, access: str, addresses: np.ndarray, origins: np.ndarray, mask: np.ndarray, width: int
    ) -> None:
        """`mask` has the shape of `addresses`, and `origins` can be broadcast to it."""
        if origins.size == 1:
            extent = self._extent(origins.item())
            if (
                extent
                and extent.start <= addresses.min()
                and addresses.max() <= extent.start + extent.size - width
            ):
                return
        distinct, places = np.unique(origins, return_inverse=True)
        extents = [self._extent(origin) for origin in distinct.tolist()]
        spans = np.array([(one.start, one.start + one.size) if one else (0, 0) for one in extents], np.int64)
        places = places.reshape(origins.shape)
        signed = addresses.view(np.int64)
        before, past = spans[places, 0] - signed, signed + width - spans[places, 1]
        distances = np.where(mask, np.maximum(before, past), 0)
        if distances.max() <= 0:
            return
        worst = np.unravel_index(distances.argmax(), distances.shape)
        extent = extents[np.broadcast_to(places, distances.shape)[worst]]
        raise self._fault(access, extent, int(signed[worst]), width, int((distances > 0).sum()))

    def _fault(
        self, access: str, extent: Extent | None, address: int, width: int, count: int
    ) -> MemoryCheckError:
        if extent is None:
            detail = f"The {access} is through a pointer that is null, or whose tensor was freed."
        else:
            is_before = address < extent.start
            distance = extent.start - address if is_before else address + width - extent.start - extent.size
            detail = (
                f"The {access} reaches {distance:,} bytes ({-(-distance // width):,} elements) "
                f"{'before the start' if is_before else 'past the end'} of the {extent.size:,} bytes "
                f"allocated for {extent.describe()}."
            )
        lanes = f" {count:,} unmasked lanes are outside." if count > 1 else ""
        return fault(f"Out-of-bounds {access} in {self._kernel}", [detail + lanes], self._launcher)
