"""The operations of Triton's interpreter, for many programs at a time."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

from . import memory, origins
from .bounds import Bounds
from .descriptors import Descriptor, scaled
from .values import Value, converted, from_bits, memory_type, to_bits

# Programs × block size. Enough to hide Python's overhead, and little enough to stay in cache.
MAX_ELEMENTS = 1 << 19


class Split(BaseException):
    """These programs cannot go on together: those with equal `labels` can."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels


def agreed(values: np.ndarray) -> Any:
    """The one value that all programs hold."""
    values = values.reshape(-1)
    if len(values) > 1 and (values != values[0]).any():
        raise Split(values)
    return values[0].item()


def _spread(*arrays: np.ndarray) -> Sequence[np.ndarray]:
    if all(array.shape == arrays[0].shape for array in arrays):
        return arrays
    return np.broadcast_arrays(*arrays)


def _stretch(data: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    full = (len(data), *shape)
    if math.prod(full) > 4096:
        return np.broadcast_to(data, full)
    stretched = np.empty(full, data.dtype)  # several times quicker to make than a view
    stretched[...] = data
    return stretched


def _rearranged(block: Value, move: Callable[[np.ndarray], np.ndarray]) -> Value:
    return Value(move(block.data), block.dtype, origins.moved(block, move))


def _combined(combine: Callable[..., np.ndarray], *blocks: Value) -> Value:
    data = combine(*(block.data for block in blocks))
    return Value(data, blocks[-1].dtype, origins.combined(combine, *blocks))


class LockstepBuilder(InterpreterBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)
        self.programs = np.arange(0)
        self.program_ids: Sequence[np.ndarray] = ()
        self.repeated_polls = 0  # atomics and volatile loads that read what they had read before
        self.bounds: Bounds | None = None  # None with the memory check off
        self._overwritten: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._polls: set[int] = set()

    def begin(self, programs: np.ndarray) -> None:
        self.programs, self.program_ids = programs, np.unravel_index(programs, self.grid_dim)
        self._overwritten, self._polls = [], set()

    def undo_stores(self) -> None:
        while self._overwritten:
            memory.store(*self._overwritten.pop())

    def create_get_program_id(self, axis: int) -> Value:
        ids = self.program_ids[axis].astype(np.int32)
        return Value(ids[:1] if self.grid_dim[axis] == 1 else ids, tl.int32)

    # Memory

    def _check(self, access: str, pointers: Value, addresses: np.ndarray, mask: np.ndarray) -> None:
        if self.bounds:
            width = memory_type(pointers.get_element_ty()).itemsize
            origin = addresses if pointers.origin is None else pointers.origin
            self.bounds.check(access, addresses, origin, mask, width)

    def _about_to_write(self, addresses: np.ndarray, mask: np.ndarray, dtype: np.dtype) -> None:
        if len(self.programs) > 1:
            self._overwritten.append((addresses, memory.load(addresses, mask, dtype), mask))

    def _polled(self, addresses: np.ndarray, answer: Value) -> Value:
        poll = hash((addresses.tobytes(), answer.data.tobytes()))
        self.repeated_polls += poll in self._polls
        self._polls.add(poll)
        return answer

    def create_masked_load(
        self, pointers: Value, mask: Value, other: Value | None, cache: Any, eviction: Any, is_volatile: bool
    ) -> Value:
        dtype = pointers.get_element_ty()
        addresses, wanted = _spread(pointers.data, mask.data)
        self._check("load", pointers, addresses, wanted)
        loaded = from_bits(memory.load(addresses, wanted, memory_type(dtype)), dtype)
        if other is not None and not wanted.all():
            loaded.data = np.where(wanted, loaded.data, other.data)
        if self.bounds:
            loaded.origin = origins.of_number(loaded.data)
        return self._polled(addresses, loaded) if is_volatile else loaded

    def create_masked_store(self, pointers: Value, value: Value, mask: Value, *hints: Any) -> None:
        bits = to_bits(value.data, pointers.get_element_ty())
        addresses, bits, wanted = _spread(pointers.data, bits, mask.data)
        self._check("store", pointers, addresses, wanted)
        self._about_to_write(addresses, wanted, bits.dtype)
        memory.store(addresses, bits, wanted)

    def _for_each_program(self, *values: Value) -> list[Value]:
        """An atomic happens once for each program, even where they all agree on its arguments."""
        shape = (len(self.programs), *values[0].data.shape[1:])
        return [
            Value(np.broadcast_to(value.data, shape).copy(), value.dtype, value.origin) for value in values
        ]

    def create_atomic_rmw(self, op: Any, pointers: Value, value: Value, mask: Value, *order: Any) -> Value:
        if value.dtype.scalar.is_bf16():
            raise NotImplementedError("atomics on bfloat16")
        pointers, value, mask = self._for_each_program(pointers, value, mask)
        self._check("atomic", pointers, pointers.data, mask.data)
        self._about_to_write(pointers.data, mask.data, value.data.dtype)
        return self._polled(pointers.data, super().create_atomic_rmw(op, pointers, value, mask, *order))

    def create_atomic_cas(self, pointers: Value, expected: Value, value: Value, *order: Any) -> Value:
        # Locks are built from this, and a program that waits for one must not hold up its owner.
        agreed(self.programs)
        self._check("atomic", pointers, pointers.data, np.ones(pointers.data.shape, bool))
        return self._polled(pointers.data, super().create_atomic_cas(pointers, expected, value, *order))

    def create_addptr(self, pointers: Value, offset: Value) -> Value:
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        steps = np.multiply(offset.data, width, dtype=np.int64, casting="unsafe")
        return Value(pointers.data + steps.view(np.uint64), pointers.dtype, pointers.origin)

    # Arithmetic

    def get_null_value(self, dtype: tl.dtype) -> Value:
        return converted(np.zeros(1), dtype)

    def get_bf16(self, value: float) -> Value:
        return converted(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: Value, dtype: tl.dtype) -> Value:
        result = converted(source.data, dtype.scalar)
        if source.origin is not None and result.dtype in (tl.int64, tl.uint64):
            result.origin = source.origin
        return result

    def create_fp_to_fp(self, source: Value, dtype: tl.dtype, rounding: Any) -> Value:
        return converted(source.data, dtype.scalar)

    def create_bitcast(self, source: Value, dtype: tl.dtype) -> Value:
        result = from_bits(to_bits(source.data, source.dtype.scalar), dtype.scalar)
        result.origin = source.origin
        return result

    create_ptr_to_int = create_bitcast

    def create_int_to_ptr(self, source: Value, dtype: tl.dtype) -> Value:
        return Value(source.data.astype(np.uint64), dtype.scalar, origins.of_pointer(source))

    def unary_op(self, operand: Value, op: Callable[..., np.ndarray]) -> Value:
        return Value(op(operand.data), operand.dtype)

    def binary_op(self, left: Value, right: Value, op: Callable[..., np.ndarray]) -> Value:
        result = op(left.data, right.data)
        if result.dtype == np.bool_:
            return Value(result, tl.int1)
        value = converted(result, left.dtype.scalar)
        if left.origin is not None or right.origin is not None:
            value.origin = origins.of_result(op, left, right)
        return value

    def ternary_op(self, first: Value, second: Value, third: Value, op: Callable[..., np.ndarray]) -> Value:
        # A scalar condition may choose between blocks.
        missing_axes = (1,) * (third.data.ndim - first.data.ndim)
        return _combined(
            functools.partial(op, first.data.reshape(first.data.shape + missing_axes)), second, third
        )

    def create_fabs(self, operand: Value) -> Value:
        return self.unary_op(operand, np.abs)

    def create_dot(self, left: Value, right: Value, sum_so_far: Value, *precision: Any) -> Value:
        wide = np.promote_types(sum_so_far.data.dtype, np.float32 if left.dtype.is_floating() else np.int32)
        product = np.ascontiguousarray(left.data, wide) @ np.ascontiguousarray(right.data, wide)
        return converted(product + sum_so_far.data, sum_so_far.dtype)

    def create_assert(self, condition: Value, message: str) -> None:
        assert condition.data.all(), message

    def create_assume(self, condition: Value) -> None:
        """A hint to the compiler."""

    # Shapes

    def _make_room(self, shape: Sequence[int]) -> None:
        programs, fitting = len(self.programs), max(1, MAX_ELEMENTS // math.prod(shape))
        if programs > fitting:
            raise Split(np.arange(programs) // fitting)

    def create_make_range(self, block: tl.block_type, start: int, stop: int) -> Value:
        return Value(np.arange(start, stop, dtype=np.int32)[None], tl.int32)

    def create_splat(self, block: tl.block_type, scalar: Value) -> Value:
        shape = [int(size) for size in block.shape]
        return self.create_broadcast(
            _rearranged(scalar, lambda data: data.reshape(-1, *[1] * len(shape))), shape
        )

    def create_unsplat(self, block: Value) -> Value:
        return _rearranged(block, np.ravel)

    def create_broadcast(self, block: Value, shape: Sequence[int]) -> Value:
        shape = [int(size) for size in shape]
        self._make_room(shape)
        return Value(_stretch(block.data, shape), block.dtype, block.origin)

    def create_expand_dims(self, block: Value, axis: int) -> Value:
        return _rearranged(block, lambda data: data[(slice(None),) * (axis + 1) + (None,)])

    def create_reshape(self, block: Value, shape: Sequence[int], may_reorder: bool) -> Value:
        return _rearranged(block, lambda data: data.reshape(len(data), *shape))

    def create_trans(self, block: Value, order: Sequence[int]) -> Value:
        return _rearranged(block, lambda data: data.transpose(0, *(axis + 1 for axis in order)))

    def create_cat(self, left: Value, right: Value) -> Value:
        return _combined(lambda *halves: np.concatenate(_spread(*halves), axis=1), left, right)

    def create_join(self, left: Value, right: Value) -> Value:
        return _combined(lambda *halves: np.stack(_spread(*halves), axis=-1), left, right)

    def create_split(self, block: Value) -> tuple[Value, Value]:
        return _rearranged(block, lambda data: data[..., 0]), _rearranged(block, lambda data: data[..., 1])

    def create_gather(self, source: Value, indices: Value, axis: int) -> Value:
        return _rearranged(source, lambda data: np.take_along_axis(data, indices.data, axis + 1))

    def create_histogram(self, block: Value, bins: int, mask: Value | None) -> Value:
        values, wanted = _spread(block.data, np.ones(1, bool) if mask is None else mask.data)
        wanted = wanted & (values >= 0) & (values < bins)
        cells = values + bins * np.arange(len(values))[:, None]
        counts = np.bincount(cells[wanted], minlength=bins * len(values))
        return Value(counts.reshape(-1, bins).astype(np.int32), tl.int32)

    def create_inline_asm(self, code: str, constraints: str, values: list[Value], *rest: Any) -> Any:
        """Only a wait for memory, whose result means nothing. Here every access is done when it returns."""
        if not re.fullmatch(r"s_waitcnt[\w ()]*", code):
            raise NotImplementedError("inline assembly")
        return SimpleNamespace(get_result=lambda index: values[0])

    # Descriptors and scaled products

    def create_make_tensor_descriptor(
        self, base: Value, shape: Any, strides: Any, block: Any, is_signed: bool, padding: Any = None
    ) -> Descriptor:
        self._make_room(block := [int(size) for size in block])
        return Descriptor(base, shape, strides, block, "NAN" in str(padding))

    def create_descriptor_load(self, descriptor: Descriptor, offsets: Sequence[Value], *hints: Any) -> Value:
        other = Value(np.full(1, np.nan, np.float32), tl.float32) if descriptor.pads_with_nan else None
        return self.create_masked_load(*descriptor.block_at(offsets), other, None, None, False)

    def create_descriptor_store(self, descriptor: Descriptor, value: Value, offsets: Sequence[Value]) -> None:
        pointers, inside = descriptor.block_at(offsets)
        self.create_masked_store(pointers, value, inside)

    def create_descriptor_gather(self, *args: Any) -> None:
        raise NotImplementedError("gathers and scatters through a tensor descriptor")

    create_descriptor_scatter = create_descriptor_gather

    def create_dot_scaled(
        self,
        left: Value,
        left_scales: Value | None,
        left_format: Any,
        right: Value,
        right_scales: Value | None,
        right_format: Any,
        fast_math: bool,
        left_along_k: bool,
        right_along_k: bool,
        sum_so_far: Value,
    ) -> Value:
        rows = scaled(left.data, left_scales, "E2M1" in str(left_format), left_along_k)
        columns = scaled(
            right.data.swapaxes(-1, -2), right_scales, "E2M1" in str(right_format), right_along_k
        )
        return converted(rows @ columns.swapaxes(-1, -2) + sum_so_far.data, sum_so_far.dtype)
