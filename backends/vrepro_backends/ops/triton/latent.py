"""One kernel for MLA a query at a time: over a list of slots, or over a request's blocks.

A program takes 16 heads of one query through its keys with a running softmax. Keys are the rows of both
products and heads the columns, so that few heads still fill the matrix units.
"""

# The kernels grow tuples in unrolled loops, as Triton has no lists that grow.
# mypy: disable-error-code="assignment"

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl

from vrepro_backends.ops.triton.ragged import Sequences, find_request
from vrepro_backends.ops.triton.splits import FLOOR, Splits, own_keys
from vrepro_backends.ops.triton.target import (
    UnsupportedInputError,
    dot_type,
    is_tile_size,
    split_scale,
    tuning,
)

TILE_HEADS = 16
# PTX that sorts four fp8 values into the even and the odd two, and widens one of those pairs to fp16.
_WIDEN = (
    "{{ .reg .b16 even, odd; .reg .b32 t; prmt.b32 t, $1, 0, 0x3120; mov.b32 {{even, odd}}, t; "
    "cvt.rn.f16x2.e4m3x2 $0, {}; }}"
)
_EVEN, _ODD = tl.constexpr(_WIDEN.format("even")), tl.constexpr(_WIDEN.format("odd"))


@triton.jit
def _used_stop(row: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """One past the last slot of `row[first:stop]` that is not padding: short contexts are mostly padding."""
    used = first
    for start in range(first, stop, 2048):
        columns = start + tl.arange(0, 2048)
        slots = tl.load(row + columns, mask=columns < stop, other=-1)
        used = tl.maximum(used, tl.max(tl.where(slots >= 0, columns + 1, 0)))
    return used


@triton.jit
def _dims(piece: tl.constexpr, PIECE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """The latent's dims in a piece. With a step of 2, pieces hold the even and the odd dims in turn."""
    return tl.arange(0, PIECE) * STEP + (piece // STEP * STEP * PIECE + piece % STEP)


@triton.jit
def _load_pieces(
    vectors: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, PIECE: tl.constexpr, STEP: tl.constexpr = 1
) -> tl.tuple:
    """The vectors at these addresses, one a row, in pieces: a thread then needs few addresses."""
    pieces = ()
    for piece in tl.static_range(DIM // PIECE):
        pieces += (tl.load(vectors[:, None] + _dims(piece, PIECE, STEP), mask=mask[:, None], other=0.0),)
    return pieces


@triton.jit
def _store_pieces(
    vectors: tl.tensor, pieces: tl.tuple, norm: tl.tensor, mask: tl.tensor, STEP: tl.constexpr
) -> None:
    """Store the pieces of the vectors at these addresses, one a column."""
    for piece in tl.static_range(len(pieces)):
        target = vectors[None, :] + _dims(piece, pieces[0].shape[0], STEP)[:, None]
        tl.store(target, pieces[piece] * norm[None, :], mask=mask[None, :])


@triton.jit
def _widen(pieces: tl.tuple, TRANSPOSE: tl.constexpr, STEP: tl.constexpr, DOT: tl.constexpr) -> tl.tuple:
    """Pieces of keys as operands. With a step of 2 each entry is two fp8 values, and gives two pieces.

    A GPU transposes 16-bit values as it reads them from shared memory, but bytes only one by one.
    """
    wide = ()
    for index in tl.static_range(len(pieces)):
        piece = tl.trans(pieces[index]) if TRANSPOSE else pieces[index]
        if STEP == 1:
            wide += (piece.to(DOT),)
        else:
            even = tl.inline_asm_elementwise(_EVEN, "=r,r", [piece], tl.float16, True, 2)
            wide += (even, tl.inline_asm_elementwise(_ODD, "=r,r", [piece], tl.float16, True, 2))
    return wide


@triton.jit
def _locate(
    entries: tl.tensor,
    columns: tl.tensor,
    stop: tl.tensor,
    block_stride: tl.tensor,
    row_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    PAGED: tl.constexpr,
) -> tl.tuple:
    """The offsets in the cache of the keys in these columns, and which of them there are."""
    if PAGED:
        blocks, rows, seen = entries, columns % BLOCK_SIZE, columns < stop
    else:
        blocks, rows, seen = entries // BLOCK_SIZE, entries % BLOCK_SIZE, entries >= 0
    return blocks.to(tl.int64) * block_stride + rows * row_stride, seen


@triton.jit(
    do_not_specialize=["table_stride", "width", "requests"],
    do_not_specialize_on_alignment=["table", "query_starts", "seq_lens", "kv_scale"],
)
def _attend(
    q: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    kv_scale: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_masses: tl.tensor,
    score_scale: tl.tensor,
    value_scale: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    block_stride: tl.tensor,
    row_stride: tl.tensor,
    table_stride: tl.tensor,
    out_stride: tl.tensor,
    out_head_stride: tl.tensor,
    width: tl.tensor,
    requests: tl.tensor,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    ROPE: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    DOT: tl.constexpr,
    AHEAD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`table` has a row of slots for each query, or with `seq_lens` a row of blocks for each request."""
    paged: tl.constexpr = seq_lens is not None
    head_tiles: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    token = (tl.program_id(0) // head_tiles).to(tl.int64)
    heads = tl.program_id(0) % head_tiles * TILE_HEADS + tl.arange(0, TILE_HEADS)
    real = heads < HEADS
    if kv_scale is not None:
        cache_scale = tl.load(kv_scale).to(tl.float32)
        score_scale *= cache_scale
        value_scale *= cache_scale

    q += token * q_stride + heads.to(tl.int64) * q_head_stride
    q_rows = _load_pieces(q, real, VALUE, PIECE, STEP)
    if ROPE:  # apart from the latent, so that 576 needs no padding to 1024
        q_rows += _load_pieces(q + VALUE, real, ROPE, ROPE)
    keys_an_entry: tl.constexpr = 1 if seq_lens is None else BLOCK_SIZE
    if seq_lens is None:
        table += token * table_stride
        first, stop = own_keys(0, width, TILE_KEYS)
        stop = _used_stop(table, first, stop)
    else:
        request, end, length = find_request(query_starts, seq_lens, requests, token.to(tl.int32))
        table += request * table_stride
        first, stop = own_keys(0, tl.minimum(length - (end - 1 - token.to(tl.int32)), width), TILE_KEYS)

    q_range = tl.full([TILE_HEADS], 1.0, tl.float32)
    if tl.float16 == DOT and q.dtype.element_ty.is_bf16():  # scale down what fp16 could not hold
        for piece in tl.static_range(len(q_rows)):
            q_range = tl.maximum(q_range, tl.max(tl.abs(q_rows[piece].to(tl.float32)), axis=1) / 32768)
    q_columns, mixed = (), ()
    for piece in tl.static_range(len(q_rows)):
        q_columns += (tl.trans((q_rows[piece].to(tl.float32) * (1 / q_range)[:, None]).to(DOT)),)
    head_scales = (score_scale * q_range)[None, :]
    for _ in tl.static_range(VALUE // PIECE):
        mixed += (tl.zeros([PIECE, TILE_HEADS], tl.float32),)

    peak = tl.full([TILE_HEADS], FLOOR, tl.float32)
    masses = tl.zeros([TILE_KEYS, TILE_HEADS], tl.float32)  # summed over keys once, after the loop
    # With the table's entries fetched by hand a step early, Triton spends all its stages on the keys.
    columns = first + tl.arange(0, TILE_KEYS)
    upcoming = tl.load(table + columns // keys_an_entry, mask=columns < stop, other=-1)
    for start in range(first, stop, TILE_KEYS):
        columns = start + tl.arange(0, TILE_KEYS)
        later = columns + TILE_KEYS
        if AHEAD:
            entries = upcoming
        else:
            entries = tl.load(table + columns // keys_an_entry, mask=columns < stop, other=-1)
        upcoming = tl.load(table + later // keys_an_entry, mask=later < stop, other=-1)
        offsets, seen = _locate(entries, columns, stop, block_stride, row_stride, BLOCK_SIZE, paged)
        rows = (cache + offsets).to(tl.pointer_type(tl.int16)) if STEP == 2 else cache + offsets
        latent = _load_pieces(rows, seen, VALUE // STEP, PIECE)
        if ROPE:
            rope = _load_pieces(cache + offsets + VALUE, seen, ROPE, ROPE)[0]
        keys, scores = _widen(latent, False, STEP, DOT), tl.zeros([TILE_KEYS, TILE_HEADS], tl.float32)
        for piece in tl.static_range(len(keys)):
            scores = tl.dot(keys[piece], q_columns[piece], scores, input_precision="ieee")
        if ROPE:
            scores = tl.dot(rope.to(DOT), q_columns[len(keys)], scores, input_precision="ieee")

        scores = tl.where(seen[:, None], scores * head_scales, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=0))
        decay = tl.exp2(peak - new_peak)[None, :]
        weights = tl.exp2(scores - new_peak[None, :])
        masses, peak = masses * decay + weights, new_peak
        weights = weights.to(DOT)
        values, updated = _widen(latent, True, STEP, DOT), ()
        for piece in tl.static_range(VALUE // PIECE):
            updated += (tl.dot(values[piece], weights, mixed[piece] * decay, input_precision="ieee"),)
        mixed = updated

    mass = tl.maximum(tl.sum(masses, axis=0), 1e-30)
    if tl.num_programs(1) == 1:
        vectors = out + token * out_stride + heads.to(tl.int64) * out_head_stride
        _store_pieces(vectors, mixed, value_scale / mass, real, STEP)
    else:
        part = (token * HEADS + heads) * tl.num_programs(1) + tl.program_id(1)
        _store_pieces(parts + part * VALUE, mixed, value_scale / mass, real, STEP)
        tl.store(part_masses + part, peak + tl.log2(mass), mask=real)


def require_tile_sizes(dim: int, value_dim: int) -> None:
    rope_dim = dim - value_dim
    if not is_tile_size(value_dim) or (rope_dim and not is_tile_size(rope_dim)):
        raise UnsupportedInputError(
            "The Triton MLA needs a latent and a rotary part that are powers of two from 16 up, "
            f"not {value_dim} + {rope_dim}. Use the torch implementation for this model."
        )


def attend(
    q: torch.Tensor,
    cache: torch.Tensor,
    keys: torch.Tensor | Sequences,
    scale: float,
    kv_scale: torch.Tensor | float,
    out: torch.Tensor,
) -> None:
    """Attention of each query over its row of slots in `keys`, or over its request up to its own position."""
    tokens, heads, dim = q.shape
    value_dim, is_fp8 = out.shape[2], cache.element_size() == 1
    if isinstance(keys, Sequences):
        tables, requests, width = keys, keys.requests, keys.block_table.shape[1] * cache.shape[1]
        tile = tuning().mla_decode
    else:
        tables, requests, width = (keys, None, None), 0, keys.shape[1]
        tile = tuning().latent if dim > value_dim else tuning().latent_without_rope
    if is_fp8:
        is_even = all(number % 2 == 0 for number in (*cache.stride()[:2], cache.storage_offset()))
        has_pairs = cache.dtype == torch.float8_e4m3fn and is_even and value_dim >= 32
        tile = tuning().latent_fp8 if has_pairs else replace(tuning().latent_fp8, keys=32, step=1)
    dtype = q.dtype if q.element_size() > 1 else torch.bfloat16
    if torch.float32 in (dtype, cache.dtype):  # twice the bytes, in the same shared memory
        tile = replace(tile, keys=16, stages=1, step=1)
    programs = tokens * triton.cdiv(heads, TILE_HEADS)
    splits = Splits.to_fill_gpu(out, programs, tile.resident, triton.cdiv(width, tile.keys))

    device_scale, host_scale = split_scale(kv_scale)
    _attend[programs, splits.number](
        q,
        cache,
        *tables,
        device_scale,
        out,
        *splits,
        scale * host_scale * math.log2(math.e),
        host_scale,
        *q.stride()[:2],
        *cache.stride()[:2],
        tables[0].stride(0),
        *out.stride()[:2],
        width,
        requests,
        HEADS=heads,
        VALUE=value_dim,
        ROPE=dim - value_dim,
        PIECE=min(value_dim // tile.step, tile.piece),
        BLOCK_SIZE=cache.shape[1],
        TILE_HEADS=TILE_HEADS,
        TILE_KEYS=tile.keys,
        # fp8 widens to fp16 in one instruction, and to bf16 in several.
        DOT=dot_type(torch.float16 if is_fp8 and dtype.itemsize == 2 else dtype),
        AHEAD=tile.ahead,
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    splits.merge_into(out)
