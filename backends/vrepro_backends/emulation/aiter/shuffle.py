"""The orders in which AITER's matrix cores read weights and scales. A kernel's stand-in undoes them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..modes.dry.tensors import shuffling_once
from ..rows import like, require
from . import checks
from .table import AITER, FP8

_TILE_ROWS, _TILE_BYTES = 16, 16
_SCALE_ROWS, _SCALE_COLUMNS = 256, 8
_UNWRITTEN = 0xFF  # NaN, as an E8M0 scale


class _Order(NamedTuple):
    """A tensor is cut along `sizes`, and its pieces are stored with the axes in the order `axes`."""

    sizes: tuple[int, ...]
    axes: tuple[int, ...]

    def applied(self, tensor: Tensor) -> Tensor:
        return _bits(tensor).reshape(self.sizes).permute(self.axes).reshape(tensor.shape).view(tensor.dtype)

    def undone(self, tensor: Tensor) -> Tensor:
        stored = tuple(self.sizes[axis] for axis in self.axes)
        return _Order(stored, tuple(map(self.axes.index, range(len(stored))))).applied(tensor)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def _weight_order(weight: Tensor, pairs: bool, tile_rows: int = _TILE_ROWS) -> _Order:
    """With `pairs`, tiles of the gate take turns with those of the up projection."""
    halves, run = 1 + pairs, _TILE_BYTES // weight.element_size()
    rows, columns = weight.shape[-2:]
    sizes = (-1, halves, rows // halves // tile_rows, tile_rows, columns // run, run)
    return _Order(sizes, (0, 2, 1, 4, 3, 5))


def _scale_order(scales: Tensor, paired_experts: int) -> _Order:
    """Tiles of rows lie in twos: neighbours, or with `paired_experts` a gate's and an up projection's."""
    rows, columns = scales.shape
    tiles = rows // (2 * _TILE_ROWS)
    leading = (paired_experts, 2, tiles // paired_experts) if paired_experts else (tiles, 2, 1)
    return _Order((*leading, _TILE_ROWS, columns // _SCALE_COLUMNS, 2, 4), (0, 2, 4, 6, 3, 5, 1))


def _shuffled(x: Tensor, layout: Any = (16, 16), is_guinterleave: bool = True, pad_k_to: int = 0) -> Tensor:
    columns = x.shape[-1] + -x.shape[-1] % (pad_k_to or 1)
    if not is_guinterleave:
        checks.weight_tiles(x.shape[-2], columns, layout)
    shuffled = shuffling_once(like, x, *x.shape[:-1], columns)
    vars(shuffled)["is_shuffled"] = True
    return shuffled


@AITER.computes("aiter.ops.shuffle", shape=_shuffled)
def shuffle_weight(
    x: Tensor, layout: tuple[int, int] = (16, 16), *, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor:
    require(layout[0] == _TILE_ROWS, f"kernels that read tiles of {layout[0]} rows")
    checks.weight_tiles(x.shape[-2], x.shape[-1], layout)
    shuffled = _weight_order(x, is_guinterleave and gate_up).applied(x)
    vars(shuffled)["is_shuffled"] = True
    return shuffled


@AITER.computes("aiter.ops.shuffle", shape=lambda src: _shuffled(src))
def shuffle_weight_a16w4(src: Tensor, lanes: int, gate_up: bool) -> Tensor:
    return shuffle_weight(src, (lanes, 16), is_guinterleave=True, gate_up=gate_up)


def _padded_scales(src: Tensor, is_guinterleave: bool = True) -> Tensor:
    if src is None or src.dtype == torch.float32:
        return src
    rows = len(src) + (0 if is_guinterleave else -len(src) % _SCALE_ROWS)
    return like(src, rows, src.shape[1] + -src.shape[1] % _SCALE_COLUMNS)


@AITER.computes(
    "aiter.ops.shuffle aiter.utility.fp4_utils",
    "shuffle_scale e8m0_shuffle",
    check=checks.scale_matrix,
    shape=_padded_scales,
)
def shuffle_scale(
    src: Tensor, experts_cnt: int = 0, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor:
    if src is None or src.dtype == torch.float32:
        return src
    padding = (0, -src.shape[1] % _SCALE_COLUMNS, 0, 0 if is_guinterleave else -len(src) % _SCALE_ROWS)
    padded = F.pad(_bits(src), padding, value=_UNWRITTEN).view(src.dtype)
    return _scale_order(padded, experts_cnt if is_guinterleave and gate_up else 0).applied(padded)


@AITER.computes("aiter.ops.shuffle", check=checks.scale_matrix, shape=_padded_scales)
def shuffle_scale_a16w4(src: Tensor, experts_cnt: int, gate_up: bool) -> Tensor:
    return shuffle_scale(src, experts_cnt, True, gate_up)


AITER.shapes("moe_shuffle_weight")(lambda source, *args, **kwargs: _shuffled(source))
AITER.shapes("moe_shuffle_scale")(lambda source, *args, **kwargs: shuffle_scale(source, *args, **kwargs))
AITER.shapes("shuffle_scale_for_int4 interleave_gate_up_rows")(lambda source, *args, **kwargs: like(source))
AITER.shapes("pack_int8_to_packed_int4")(lambda source: like(source, source.numel() // 2))


def weight_as_read(weight: Tensor, *, pairs: bool = False) -> Tensor:
    """The matrix that a kernel takes `weight` for. It is wrong unless `weight` was shuffled just once."""
    return _weight_order(weight, pairs).undone(weight)


def scales_as_read(scales: Tensor, packed: Tensor, *, pairs: bool = False) -> Tensor:
    """The same for the scales of the MXFP4 or MXFP8 matrices `packed`."""
    groups = packed.shape[-1] // (32 if packed.dtype == FP8 else 16)
    grid = _bits(scales).reshape(-1, groups + -groups % _SCALE_COLUMNS)
    plain = _scale_order(grid, len(packed) if pairs else 0).undone(grid)
    return plain[: packed.shape[:-1].numel(), :groups].reshape(*packed.shape[:-1], groups)
