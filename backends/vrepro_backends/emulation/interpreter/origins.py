"""How a value's origin follows it: through integer arithmetic too, since kernels compute addresses so."""

from collections.abc import Callable

import numpy as np

from ..memory_check.allocations import lowest_address
from .values import Value

NONE = np.zeros(1, np.uint64)


def of_number(data: np.ndarray) -> np.ndarray | None:
    """A 64-bit integer from outside the kernel is its own origin, if it is large enough for an address."""
    if data.dtype.itemsize != 8 or data.dtype.kind == "f" or data.max() < lowest_address():
        return None
    return np.maximum(data.view(np.int64), 0).view(np.uint64)


def of_pointer(number: Value) -> np.ndarray:
    """Where the origin was lost on the way, the address itself is the best that is known."""
    address = number.data.astype(np.uint64)
    if number.origin is None:
        return address
    return number.origin if number.origin.all() else np.where(number.origin, number.origin, address)


def of_result(op: Callable[..., np.ndarray], left: Value, right: Value) -> np.ndarray | None:
    first, second = (NONE if value.origin is None else value.origin for value in (left, right))
    if op in (np.add, np.bitwise_and, np.bitwise_or):  # an offset is smaller than its base
        return np.maximum(first, second)
    if op is np.subtract:  # the difference of two addresses is no address
        return np.where(second > first // 2, NONE, first)
    return None


def moved(value: Value, move: Callable[[np.ndarray], np.ndarray]) -> np.ndarray | None:
    """The origin of a value whose elements `move` rearranges."""
    if value.origin is None:
        return None
    if value.origin.size == 1:
        return value.origin.reshape(1)
    return move(np.broadcast_to(value.origin, value.data.shape))


def combined(combine: Callable[..., np.ndarray], *values: Value) -> np.ndarray | None:
    """The origin of a value whose elements `combine` takes from several."""
    if all(value.origin is None for value in values):
        return None
    origins = (np.broadcast_to(NONE if v.origin is None else v.origin, v.data.shape) for v in values)
    return combine(*origins)
