"""The best K columns of each row, by radix selection: no sort and no workspace.

A program narrows down the K-th best value of its row three bits a pass, stops as soon as the choice is
settled, and writes out the chosen columns.
"""

import torch
import triton
import triton.language as tl

from vrepro_backends.ops.triton.target import Tile, UnsupportedInputError, require_dense_rows


@triton.jit
def ordered(values: tl.tensor) -> tl.tensor:
    """fp32 values as unsigned integers in the same order."""
    bits = values.to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def read(row: tl.tensor, columns: tl.tensor, first: tl.tensor, stop: tl.tensor, width: tl.tensor) -> tl.tuple:
    """`row[columns]` and which are in `[first, stop)`. The load's bound is aligned, to vectorise it."""
    values = tl.load(row + columns, mask=columns < tl.minimum(tl.cdiv(stop, 16) * 16, width))
    return values, (columns - first).to(tl.uint32) < (stop - first).to(tl.uint32)


@triton.jit
def row_range(starts: tl.tensor, ends: tl.tensor, row: tl.tensor, keys: tl.tensor) -> tl.tuple:
    first = 0 if starts is None else tl.maximum(tl.load(starts + row), 0).to(tl.int32)
    return first, tl.maximum(tl.minimum(tl.load(ends + row), keys).to(tl.int32), first)


@triton.jit
def write_chosen(
    logits: tl.tensor,
    out: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    width: tl.tensor,
    low: tl.tensor,
    reach: tl.tensor,
    written: tl.tensor,
    wanted: tl.tensor,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Append the columns of `[first, stop)` above `[low, low + reach]`, and the first `wanted` inside it.

    Columns are counted from `origin`. Gives the new length of `out`.
    """
    lanes = tl.arange(0, TILE)
    for start in tl.range(first // 16 * 16, stop, TILE, num_stages=STAGES):
        values, visible = read(logits, start + lanes, first, stop, width)
        ranks = ordered(values)
        candidate = visible & (values != -float("inf")) & (ranks >= low)
        # One scan counts both kinds: those above in the low half, those inside in the high half.
        flags = tl.where(candidate, tl.where(ranks - low <= reach, 1 << 16, 1), 0)
        so_far, total = tl.cumsum(flags), tl.sum(flags)
        places = written + (so_far & 0xFFFF) + tl.minimum(so_far >> 16, wanted) - 1
        taken = (flags == 1) | ((flags > 1) & (so_far >> 16 <= wanted))
        tl.store(out + places, start + lanes - origin, mask=taken)
        taken_inside = tl.minimum(total >> 16, wanted)
        written += (total & 0xFFFF) + taken_inside
        wanted -= taken_inside
    return written


@triton.jit
def pad(out: tl.tensor, written: tl.tensor, k: tl.tensor, TILE: tl.constexpr) -> None:
    for start in range(written, k, TILE):
        places = start + tl.arange(0, TILE)
        tl.store(out + places, -1, mask=places < k)


@triton.jit
def select_row(
    logits: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    spare: tl.tensor,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Write the best `k` columns of `[first, stop)` to `out`, and up to `spare` more if that saves a pass.

    Gives their number, and an `ordered` value that none of them is below.
    """
    aligned_first, lanes = first // 16 * 16, tl.arange(0, TILE)

    # Values above [low, low + reach] are taken. Of the `undecided` values inside, `wanted` more are.
    low, reach = tl.full([], 0, tl.uint32), tl.full([], 2**32 - 1, tl.uint32)
    shift, digits = tl.full([], 32, tl.int32), tl.arange(0, 8)
    undecided, wanted = stop - first, k
    while (undecided > wanted + spare) & (shift > 0):
        shift = tl.maximum(shift - 3, 0)
        counts = tl.zeros([8], tl.int32)
        # Each lane counts the eight digits in the nibbles of one word, which fill up after 15 tiles.
        for run in range(aligned_first, stop, 15 * TILE):
            nibbles = tl.zeros([1, TILE], tl.int32)
            for start in tl.range(run, tl.minimum(run + 15 * TILE, stop), TILE, num_stages=STAGES):
                values, visible = read(logits, start + lanes[None, :], first, stop, width)
                offsets = ordered(values) - low
                digit = (offsets >> shift.to(tl.uint32)).to(tl.int32) & 7
                nibbles += (visible & (offsets <= reach)).to(tl.int32) << 4 * digit
            counts += tl.sum(nibbles >> 4 * digits[:, None] & 15, axis=1)
        at_least = tl.sum(counts) - tl.cumsum(counts) + counts
        chosen = tl.max(tl.where(at_least >= wanted, digits, 0))
        undecided = tl.sum(tl.where(digits == chosen, counts, 0))
        wanted -= tl.sum(tl.where(digits > chosen, counts, 0))
        low += chosen.to(tl.uint32) << shift.to(tl.uint32)
        reach = ((1 << shift) - 1).to(tl.uint32)

    written = write_chosen(
        logits, out, first, first, stop, width, low, reach, tl.zeros_like(k), wanted + spare, TILE, STAGES
    )
    return written, low


@triton.jit(
    do_not_specialize=["out_stride", "keys", "k"], do_not_specialize_on_alignment=["starts", "ends", "out"]
)
def _select(
    logits: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    logits_stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    keys: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)  # later rows are longer: start them first
    first, stop = row_range(starts, ends, row, keys)
    out += row * out_stride
    written, _ = select_row(logits + row * logits_stride, out, first, stop, width, k, 0, TILE, STAGES)
    pad(out, written, k, TILE)


def require_float_rows(logits: torch.Tensor, out: torch.Tensor) -> None:
    if logits.dtype != torch.float32:
        raise UnsupportedInputError(f"The Triton top-k takes float32 logits, not {logits.dtype}.")
    require_dense_rows(logits=logits, out=out)


def select(
    logits: torch.Tensor,
    keys: int,
    starts: torch.Tensor | None,
    ends: torch.Tensor,
    out: torch.Tensor,
    tile: Tile,
) -> torch.Tensor:
    """Fill `out [M, K]` with each row's best columns in `[start, end)`, from its start, rising, then -1.

    Only the first `keys` columns count, -inf is never taken, and among equals the earliest win. No `starts`
    means zeros. Whether 16 divides the width of `logits` is compiled in, so keep that the same.
    """
    require_float_rows(logits, out)
    _select[(len(out),)](
        logits,
        None if starts is None else starts.contiguous(),
        ends.contiguous(),
        out,
        logits.stride(0),
        out.stride(0),
        logits.shape[1],
        min(keys, logits.shape[1]),
        out.shape[1],
        TILE=tile.keys,
        STAGES=tile.stages,
        num_warps=tile.warps,
    )
    return out
