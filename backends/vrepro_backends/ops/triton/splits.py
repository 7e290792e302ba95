"""When queries are too few to fill the GPU, several programs share one query's keys, and a kernel merges.

The number of splits follows from shapes alone, so a captured graph serves any context length.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vrepro_backends.ops.triton.target import compute_units

FLOOR = tl.constexpr(-1e30)  # a finite -inf, so that a tile with no keys gives no NaN
_MAX_SPLITS = 32
_MERGE_DIMS = 128


@triton.jit
def own_keys(first: tl.tensor, stop: tl.tensor, TILE_KEYS: tl.constexpr) -> tl.tuple:
    """This program's share of `[first, stop)`, in whole tiles. The grid's second axis counts the splits."""
    span = tl.cdiv(tl.maximum(stop - first, 0), tl.num_programs(1) * TILE_KEYS) * TILE_KEYS
    first += tl.program_id(1) * span
    return first, tl.minimum(first + span, stop)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    part_masses: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    out_head_stride: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
) -> None:
    """Average one head's parts, each by its share of the softmax mass."""
    row = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * TILE_DIMS + tl.arange(0, TILE_DIMS)
    split = tl.arange(0, MAX_SPLITS)
    part, real = row * splits + split, split < splits
    masses = tl.load(part_masses + part, mask=real, other=-float("inf"))
    values = tl.load(parts + part[:, None] * VALUE + dims, mask=real[:, None] & (dims < VALUE), other=0.0)
    shares = tl.exp2(masses - tl.max(masses))
    result = tl.sum(values * shares[:, None], axis=0) / tl.sum(shares)
    tl.store(
        out + row // HEADS * out_stride + row % HEADS * out_head_stride + dims, result, mask=dims < VALUE
    )


class Splits(NamedTuple):
    """What the programs leave for the merge. With one split they write the output, and these are empty."""

    values: torch.Tensor  # [tokens × heads, splits, value dim], each normalised by its own mass
    masses: torch.Tensor  # [tokens × heads, splits], the log2 of each part's softmax mass

    @classmethod
    def to_fill_gpu(cls, out: torch.Tensor, programs: int, resident: int, key_tiles: int) -> "Splits":
        """For `programs` that write `out`, of which a compute unit runs `resident` at once."""
        splits = max(1, min(resident * compute_units() // max(programs, 1), key_tiles, _MAX_SPLITS))
        rows = out.shape[0] * out.shape[1] if splits > 1 else 0
        values = torch.empty(rows, splits, out.shape[2], dtype=torch.float32, device=out.device)
        return cls(values, values.new_empty(rows, splits))

    @property
    def number(self) -> int:
        return self.masses.shape[1]

    def merge_into(self, out: torch.Tensor) -> None:
        """With nothing to merge the grid is empty. That still compiles the kernel, ahead of any capture."""
        dims = min(triton.next_power_of_2(out.shape[2]), _MERGE_DIMS)
        _merge[len(self.values), triton.cdiv(out.shape[2], dims)](
            *self,
            out,
            *out.stride()[:2],
            self.number,
            HEADS=out.shape[1],
            VALUE=out.shape[2],
            MAX_SPLITS=_MAX_SPLITS,
            TILE_DIMS=dims,
            num_warps=1,
        )
