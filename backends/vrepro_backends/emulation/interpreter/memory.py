"""Loads and stores by address: the process's memory as one array, which NumPy gathers from quickly."""

import functools
from types import SimpleNamespace

import numpy as np
from triton._C.libtriton import interpreter as native

_ADDRESS_BITS = 56
_FEW = 256  # up to here, Triton's own loop beats the several calls that NumPy needs


@functools.cache
def _everything(size: int) -> np.ndarray:
    """All words of `size` bytes, from the second on: NumPy refuses a null pointer."""
    layout = {"data": (size, False), "shape": ((1 << _ADDRESS_BITS) // size,), "typestr": f"=u{size}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))


def _words(addresses: np.ndarray, size: int) -> np.ndarray:
    words = addresses.view(np.int64) >> (size.bit_length() - 1)
    words -= 1
    return words


def _suits_numpy(addresses: np.ndarray, size: int) -> bool:
    return addresses.size > _FEW and not np.bitwise_or.reduce(addresses, axis=None) % size


def load(addresses: np.ndarray, mask: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Zero where `mask`, which has the shape of `addresses`, is false."""
    if not _suits_numpy(addresses, dtype.itemsize):
        return native.load(addresses, mask, np.zeros(addresses.shape, dtype), dtype)
    memory = _everything(dtype.itemsize)
    if mask.all():
        return memory.take(_words(addresses, dtype.itemsize)).view(dtype)
    bits = np.zeros(addresses.shape, memory.dtype)
    bits[mask] = memory.take(_words(addresses[mask], dtype.itemsize))
    return bits.view(dtype)


def store(addresses: np.ndarray, bits: np.ndarray, mask: np.ndarray) -> None:
    if not _suits_numpy(addresses, bits.itemsize):
        native.store(addresses, np.ascontiguousarray(bits), mask)
        return
    if not mask.all():
        addresses, bits = addresses[mask], bits[mask]
    memory = _everything(bits.itemsize)
    memory[_words(addresses, bits.itemsize)] = bits.view(memory.dtype)
