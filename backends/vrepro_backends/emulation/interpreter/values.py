"""How a Triton value is held: a NumPy array whose first axis is the programs, or 1 if they agree."""

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import _get_np_dtype

# NumPy lacks these types. Their values are held as float32, and narrowed only to go to memory.
_NARROW_FLOATS = {
    "bf16": (torch.bfloat16, torch.int16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.int8),
    "fp8e4b8": (torch.float8_e4m3fnuz, torch.int8),
    "fp8e5": (torch.float8_e5m2, torch.int8),
    "fp8e5b16": (torch.float8_e5m2fnuz, torch.int8),
}
_memory_types: dict[str, np.dtype] = {}


class Value:
    """What Triton calls a handle."""

    __slots__ = ("data", "dtype", "origin")

    def __init__(self, data: np.ndarray, dtype: tl.dtype, origin: np.ndarray | None = None) -> None:
        self.data = data
        self.dtype = dtype
        # For the memory check: the address that each element was derived from, or one for them all.
        self.origin = origin

    def get_element_ty(self) -> tl.dtype:
        return self.dtype.scalar.element_ty

    def set_attr(self, key: str, value: Any) -> None:
        """Hints to the compiler mean nothing here."""


def memory_type(dtype: tl.dtype) -> np.dtype:
    if dtype.name not in _memory_types:
        _memory_types[dtype.name] = _get_np_dtype(dtype)
    return _memory_types[dtype.name]


def _narrow(data: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    values = torch.from_numpy(np.require(data, np.float32, ["C", "W"]))
    if dtype.itemsize == 1:  # a GPU saturates where torch overflows to NaN
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype)


def converted(data: np.ndarray, dtype: tl.dtype) -> Value:
    """`data` rounded to the nearest values of `dtype`."""
    if dtype.name in _NARROW_FLOATS:
        return Value(_narrow(data, _NARROW_FLOATS[dtype.name][0]).float().numpy(), dtype)
    return Value(data.astype(memory_type(dtype), copy=False), dtype)


def to_bits(data: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    """`data` as it lies in memory."""
    if dtype.name in _NARROW_FLOATS:
        narrow, integer = _NARROW_FLOATS[dtype.name]
        return _narrow(data, narrow).view(integer).numpy().view(memory_type(dtype))
    return data.astype(memory_type(dtype), copy=False)


@functools.cache
def _meanings(narrow: torch.dtype) -> np.ndarray:
    """The value of each pattern of bits."""
    patterns = np.arange(1 << 8 * narrow.itemsize).astype(f"i{narrow.itemsize}")
    return torch.from_numpy(patterns).view(narrow).float().numpy()


def from_bits(bits: np.ndarray, dtype: tl.dtype) -> Value:
    if dtype.name in _NARROW_FLOATS:
        narrow, _ = _NARROW_FLOATS[dtype.name]
        return Value(_meanings(narrow).take(bits.view(f"u{narrow.itemsize}")), dtype)
    return Value(bits.view(memory_type(dtype)), dtype)
