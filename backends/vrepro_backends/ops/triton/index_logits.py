"""One kernel for the indexer's logits: plain or paged keys, in fp8 or MXFP4.

Keys are the rows of the product, and the heads of a few queries its columns, so that the sum over heads
stays mostly inside a thread and each key is read once for all those queries.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vrepro_backends.ops import index_cache
from vrepro_backends.ops.triton.group_topk import GROUP
from vrepro_backends.ops.triton.target import (
    UnsupportedInputError,
    compute_units,
    dot_type,
    is_tile_size,
    require_dense_rows,
    tuning,
)

MXFP4_GROUP = 32  # values that share a scale
_PROGRAMS_PER_UNIT = 16  # enough that rows of unequal length even out


class Keys(NamedTuple):
    """Keys in blocks. Plain keys are blocks of one key each, in order, with no table."""

    values: torch.Tensor  # [blocks, the values of a block]; uint8 means MXFP4
    scales: torch.Tensor  # [blocks, the scales of a block]
    block_table: torch.Tensor | None = None  # [queries, blocks]
    block_size: int = 1
    shuffled: bool = False


@triton.jit
def _from_e2m1(nibbles: tl.tensor) -> tl.tensor:
    magnitude = nibbles & 7
    # From 2 up, the three bits are a float's lowest exponent bits and its first mantissa bit.
    normal = ((magnitude + 252) << 22).to(tl.float32, bitcast=True)
    value = tl.where(magnitude < 2, magnitude.to(tl.float32) * 0.5, normal)
    return tl.where(nibbles >= 8, -value, value)


@triton.jit
def _from_mxfp4(packed: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """Bytes `[N, D / 2]`, low nibble first, and biased exponents `[N, D / 32]`, as fp32 `[N, D]`."""
    pairs = packed.to(tl.int32)
    values = tl.interleave(_from_e2m1(pairs & 15), _from_e2m1(pairs >> 4))
    scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    grouped = tl.reshape(values, [exponents.shape[0], exponents.shape[1], 32]) * scales[:, :, None]
    return tl.reshape(grouped, [packed.shape[0], packed.shape[1] * 2])


@triton.jit
def _entries(table: tl.tensor, positions: tl.tensor, stop: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    places = positions // BLOCK_SIZE
    return tl.load(table + places, mask=places * BLOCK_SIZE < stop, other=0)


@triton.jit(
    do_not_specialize=["weights_stride", "table_stride", "out_stride", "maxima_stride", "queries", "width"],
    do_not_specialize_on_alignment=["weights", "scales", "block_table", "starts", "ends", "out"],
)
def _score(
    q: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    block_table: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    maxima: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    weights_stride: tl.tensor,
    values_stride: tl.tensor,
    scales_stride: tl.tensor,
    table_stride: tl.tensor,
    out_stride: tl.tensor,
    maxima_stride: tl.tensor,
    queries: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MXFP4: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SHUFFLE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    DOT: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * TILE_QUERIES  # longest first
    rows = first_row + tl.arange(0, TILE_QUERIES)
    row_ends = tl.minimum(tl.load(ends + rows, mask=rows < queries, other=0), width).to(tl.int32)
    if starts is None:
        row_starts = tl.zeros_like(row_ends)
    else:
        row_starts = tl.maximum(tl.load(starts + rows, mask=rows < queries, other=width), 0).to(tl.int32)

    # The programs of these rows share the keys that the rows see, however wide `out` is.
    seen_start, seen_stop = tl.min(row_starts) // TILE_KEYS * TILE_KEYS, tl.max(row_ends)
    span = tl.cdiv(tl.maximum(seen_stop - seen_start, 0), tl.num_programs(1) * TILE_KEYS) * TILE_KEYS
    first = seen_start + tl.program_id(1) * span
    stop = tl.minimum(first + span, seen_stop)

    columns = tl.arange(0, TILE_QUERIES * TILE_HEADS)
    column_rows, heads = first_row + columns // TILE_HEADS, columns % TILE_HEADS
    real = (column_rows < queries) & (heads < HEADS)
    q += column_rows * q_stride + heads * q_head_stride
    q_tile = tl.load(q[None, :] + tl.arange(0, DIM)[:, None], mask=real[None, :], other=0.0).to(DOT)
    head_weights = tl.load(weights + column_rows * weights_stride + heads, mask=real, other=0.0)

    stored: tl.constexpr = DIM // 2 if MXFP4 else DIM
    dims = tl.arange(0, stored)
    if block_table is not None:
        block_table += first_row * table_stride
        upcoming = _entries(block_table, first + tl.arange(0, TILE_KEYS), stop, BLOCK_SIZE)
    for start in range(first, stop, TILE_KEYS):
        positions = start + tl.arange(0, TILE_KEYS)
        seen = positions < stop
        # Shuffled keys are interleaved, so a group of them is loaded whole.
        loaded = positions // SHUFFLE * SHUFFLE < stop if SHUFFLE else seen
        if block_table is None:
            blocks = positions.to(tl.int64)
        else:  # With the table's entries fetched a step early, Triton spends all its stages on the keys.
            blocks = tl.maximum(upcoming, 0).to(tl.int64)
            upcoming = _entries(block_table, positions + TILE_KEYS, stop, BLOCK_SIZE)
        inner = positions % BLOCK_SIZE
        key_rows = values + (blocks * values_stride + inner * stored)
        keys = tl.load(key_rows[:, None] + dims[None, :], mask=loaded[:, None], other=0.0)
        if SHUFFLE:  # Gathering each key's runs in the load itself wastes memory bandwidth.
            runs = tl.reshape(keys, [TILE_KEYS // SHUFFLE, stored // SHUFFLE, SHUFFLE, SHUFFLE])
            keys = tl.reshape(tl.permute(runs, 0, 2, 1, 3), [TILE_KEYS, stored])
        if MXFP4:
            groups = (blocks * scales_stride + inner * (DIM // 32))[:, None] + tl.arange(0, DIM // 32)
            keys = _from_mxfp4(keys, tl.load(scales + groups, mask=seen[:, None], other=0))

        per_head = tl.maximum(tl.dot(keys.to(DOT), q_tile, input_precision="ieee"), 0.0)
        per_head *= head_weights.to(tl.float32)[None, :]
        logits = tl.sum(tl.reshape(per_head, [TILE_KEYS, TILE_QUERIES, TILE_HEADS]), axis=2)
        if not MXFP4:
            logits *= tl.load(scales + blocks * scales_stride + inner, mask=seen, other=0.0)[:, None]
        visible = (positions[:, None] >= row_starts[None, :]) & (positions[:, None] < row_ends[None, :])
        tl.store(out + rows[None, :] * out_stride + positions[:, None], logits, mask=visible)
        if maxima is not None:
            grouped = tl.reshape(tl.where(visible, logits, -float("inf")), [TILE_KEYS // GROUP, GROUP])
            places = start // GROUP + tl.arange(0, TILE_KEYS // GROUP)
            best = maxima + first_row * maxima_stride + places
            tl.store(best, tl.max(grouped, axis=1), mask=places * GROUP < stop)


def score(
    q: torch.Tensor,
    keys: Keys,
    weights: torch.Tensor,
    starts: torch.Tensor | None,
    ends: torch.Tensor,
    out: torch.Tensor,
    maxima: torch.Tensor | None = None,
) -> None:
    """Write the logits of each row's `[start, end)` into `out`, and leave the rest of it alone.

    For paged keys, `maxima` can take the largest of each `GROUP` logits, which saves reading them again.
    """
    queries, heads, dim = q.shape
    mxfp4 = keys.values.dtype == torch.uint8
    if not is_tile_size(dim) or dim < MXFP4_GROUP:
        raise UnsupportedInputError(
            f"The Triton indexer needs a head size that is a power of two from 32 up, not {dim}. "
            "Use the torch implementation for this model."
        )
    require_dense_rows(q=q, keys=keys.values, scales=keys.scales, weights=weights, out=out)
    table = keys.block_table
    if table is not None:
        require_dense_rows(block_table=table)
    width = min(out.shape[1], len(keys.values) if table is None else table.shape[1] * keys.block_size)

    # bf16 holds every fp8 and MXFP4 value exactly.
    dtype = q.dtype if q.dtype == keys.values.dtype or q.dtype == torch.float32 else torch.bfloat16
    tile, tile_heads = tuning().logits, max(16, triton.next_power_of_2(heads))
    columns = tuning().logits_columns // dtype.itemsize
    tile_queries = max(1, columns // tile_heads) if table is None else 1  # paged rows share no keys
    programs = triton.cdiv(queries, tile_queries)
    splits = triton.cdiv(_PROGRAMS_PER_UNIT * compute_units(), max(programs, 1))
    _score[programs, min(splits, triton.cdiv(width, tile.keys))](
        q,
        weights,
        keys.values,
        keys.scales,
        table,
        None if starts is None else starts.contiguous(),
        ends.contiguous(),
        out,
        maxima,
        *q.stride()[:2],
        weights.stride(0),
        keys.values.stride(0),
        keys.scales.stride(0),
        0 if table is None else table.stride(0),
        out.stride(0),
        0 if maxima is None else maxima.stride(0),
        queries,
        width,
        HEADS=heads,
        DIM=dim,
        MXFP4=mxfp4,
        BLOCK_SIZE=keys.block_size,
        SHUFFLE=index_cache.TILE if keys.shuffled else 0,
        TILE_QUERIES=tile_queries,
        TILE_HEADS=tile_heads,
        TILE_KEYS=tile.keys,
        DOT=dot_type(dtype),
        GROUP=GROUP,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
