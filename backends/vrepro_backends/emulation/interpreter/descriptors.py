"""Triton's tensor descriptors, and the operands of `tl.dot_scaled`, for many programs at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import triton.language as tl

from vrepro_backends.ops.quantization import E8M0_BIAS

from .values import Value

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@dataclass
class Descriptor:
    base: Value
    shape: Sequence[Value]
    strides: Sequence[Value]
    block: Sequence[int]
    pads_with_nan: bool

    def block_at(self, offsets: Sequence[Value]) -> tuple[Value, Value]:
        """The pointers of a block, and which of them lie inside the tensor."""
        each = (-1, *[1] * len(self.block))
        steps, inside = np.zeros((1,) * len(each), np.int64), np.ones((1,) * len(each), bool)
        for axis, size in enumerate(self.block):
            along = np.arange(size).reshape([size if one == axis + 1 else 1 for one in range(len(each))])
            index = offsets[axis].data.reshape(each) + along
            steps = steps + index * self.strides[axis].data.reshape(each)
            inside = inside & (index >= 0) & (index < self.shape[axis].data.reshape(each))
        width = self.base.get_element_ty().primitive_bitwidth // 8
        addresses = self.base.data.reshape(each) + (steps * width).view(np.uint64)
        origin = self.base.origin
        origin = origin.reshape(each) if origin is not None and origin.size > 1 else origin
        return Value(addresses, self.base.dtype.scalar, origin), Value(inside, tl.int1)


def scaled(values: np.ndarray, scales: Value | None, is_fp4: bool, is_packed_along_k: bool) -> np.ndarray:
    """An operand whose last axis is K, in fp32. Its scales are `[..., rows, groups]`."""
    if is_fp4:
        axis = values.ndim - (1 if is_packed_along_k else 2)
        halves = np.stack([_FP4[values & 15], _FP4[values >> 4]], axis=axis + 1)
        values = halves.reshape(*values.shape[:axis], -1, *values.shape[axis + 1 :])
    if scales is None:
        return values.astype(np.float32)
    factors = scales.data
    if not scales.dtype.scalar.is_floating():
        factors = np.exp2(factors.astype(np.uint8).astype(np.float32) - E8M0_BIAS)
    return values * np.repeat(factors, values.shape[-1] // factors.shape[-1], axis=-1)
