"""Sparse MLA in Triton, for prefill and decode.

A program takes 16 heads of one query through its list of slots with a running softmax. Keys are the rows of
both products and heads the columns, so that few heads still fill the matrix units. When queries are too few
to fill the GPU, each list is split between programs and a second kernel merges the parts.
"""

# The kernels grow tuples in unrolled loops, as Triton has no lists that grow.
# mypy: disable-error-code="assignment"

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl

from vrepro_backends.ops.triton.target import (
    UnsupportedInputError,
    compute_units,
    dot_type,
    is_tile_size,
    require_dense_rows,
    tuning,
)

_HEADS = 16
_MAX_SPLITS = 32
_MERGE_DIMS = 128
_FLOOR = tl.constexpr(-1e30)  # a finite -inf, so that a tile with no keys gives no NaN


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
def _store_pieces(target: tl.tensor, pieces: tl.tuple, norm: tl.tensor, mask: tl.tensor) -> None:
    for piece in tl.static_range(len(pieces)):
        tl.store(target + piece * target.shape[0], pieces[piece] * norm, mask=mask)


@triton.jit
def _load_pieces(
    vectors: tl.tensor, mask: tl.tensor, VALUE: tl.constexpr, ROPE: tl.constexpr, PIECE: tl.constexpr
) -> tl.tuple:
    """The vectors at these addresses, one a row: the latent in pieces, then the rotary part.

    576 then needs no padding to 1024, and a thread reads many pieces of few rows, with few addresses.
    """
    pieces = ()
    for first in tl.static_range(0, VALUE, PIECE):
        pieces += (tl.load(vectors[:, None] + tl.arange(0, PIECE) + first, mask=mask[:, None], other=0.0),)
    if ROPE:
        pieces += (tl.load(vectors[:, None] + tl.arange(0, ROPE) + VALUE, mask=mask[:, None], other=0.0),)
    return pieces


@triton.jit(
    do_not_specialize=["slots_stride", "width", "span"], do_not_specialize_on_alignment=["slots", "kv_scale"]
)
def _attend(
    q: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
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
    slots_stride: tl.tensor,
    out_stride: tl.tensor,
    out_head_stride: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    ROPE: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    head_tiles: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    token = (tl.program_id(0) // head_tiles).to(tl.int64)
    heads = tl.program_id(0) % head_tiles * TILE_HEADS + tl.arange(0, TILE_HEADS)
    real = heads < HEADS
    dims = tl.arange(0, PIECE)
    if kv_scale is not None:
        cache_scale = tl.load(kv_scale).to(tl.float32)
        score_scale *= cache_scale
        value_scale *= cache_scale

    q_rows = _load_pieces(q + token * q_stride + heads.to(tl.int64) * q_head_stride, real, VALUE, ROPE, PIECE)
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

    slots += token * slots_stride
    first = tl.program_id(1) * span
    stop = _used_stop(slots, first, tl.minimum(first + span, width))
    peak = tl.full([TILE_HEADS], _FLOOR, tl.float32)
    masses = tl.zeros([TILE_KEYS, TILE_HEADS], tl.float32)  # summed over keys once, after the loop
    for start in range(first, stop, TILE_KEYS):
        columns = start + tl.arange(0, TILE_KEYS)
        slot = tl.load(slots + columns, mask=columns < stop, other=-1)
        offsets = (slot // BLOCK_SIZE).to(tl.int64) * block_stride + slot % BLOCK_SIZE * row_stride
        keys = _load_pieces(cache + offsets, slot >= 0, VALUE, ROPE, PIECE)
        scores = tl.zeros([TILE_KEYS, TILE_HEADS], tl.float32)
        for piece in tl.static_range(len(keys)):
            scores = tl.dot(keys[piece].to(DOT), q_columns[piece], scores, input_precision="ieee")

        scores = tl.where((slot >= 0)[:, None], scores * head_scales, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=0))
        decay = tl.exp2(peak - new_peak)[None, :]
        weights = tl.exp2(scores - new_peak[None, :])
        masses, peak = masses * decay + weights, new_peak
        weights = weights.to(DOT)
        updated = ()
        for piece in tl.static_range(VALUE // PIECE):
            values = tl.trans(keys[piece].to(DOT))
            updated += (tl.dot(values, weights, mixed[piece] * decay, input_precision="ieee"),)
        mixed = updated

    mass = tl.maximum(tl.sum(masses, axis=0), 1e-30)
    norm = (value_scale / mass)[None, :]
    if tl.num_programs(1) == 1:
        target = out + token * out_stride + heads[None, :].to(tl.int64) * out_head_stride + dims[:, None]
        _store_pieces(target, mixed, norm, real[None, :])
    else:
        part = (token * HEADS + heads) * tl.num_programs(1) + tl.program_id(1)
        _store_pieces(parts + part[None, :] * VALUE + dims[:, None], mixed, norm, real[None, :])
        tl.store(part_masses + part, peak + tl.log2(mass), mask=real)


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
    """Average one head's parts, each by its share of the softmax mass, which is stored as a log2."""
    row = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * TILE_DIMS + tl.arange(0, TILE_DIMS)
    split = tl.arange(0, MAX_SPLITS)
    part = row * splits + split
    masses = tl.load(part_masses + part, mask=split < splits, other=-float("inf"))
    values = tl.load(parts + part[:, None] * VALUE + dims[None, :], mask=(split < splits)[:, None], other=0.0)
    shares = tl.exp2(masses - tl.max(masses))
    merged = tl.sum(values * shares[:, None], axis=0) / tl.sum(shares)
    tl.store(out + row // HEADS * out_stride + row % HEADS * out_head_stride + dims, merged)


def sparse_mla(
    q: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
    value_dim: int = 512,
    kv_scale: torch.Tensor | float = 1.0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The twin of `ops.sparse_mla.sparse_mla`."""
    tokens, heads, dim = q.shape
    rope_dim, width = dim - value_dim, slots.shape[1]
    if cache.shape[-1] != dim or len(slots) != tokens:
        raise ValueError(
            f"Queries {tuple(q.shape)} do not match the cache {tuple(cache.shape)} and the slots "
            f"{tuple(slots.shape)}: they need the cache's last dimension, and one row of slots each."
        )
    if not is_tile_size(value_dim) or (rope_dim and not is_tile_size(rope_dim)):
        raise UnsupportedInputError(
            "The Triton sparse MLA needs a latent and a rotary part that are powers of two from 16 up, "
            f"not {value_dim} + {rope_dim}. Use the torch implementation for this model."
        )
    dtype = q.dtype if q.element_size() > 1 else torch.bfloat16
    if out is None:
        out = torch.empty(tokens, heads, value_dim, dtype=dtype, device=q.device)
    require_dense_rows(q=q, cache=cache, slots=slots, out=out)
    if tokens == 0 or width == 0:
        return out.zero_()
    if cache.dim() == 2 or cache.stride(0) == cache.shape[1] * cache.stride(1):
        cache = cache.view(-1, 1, dim)

    tile = tuning().attention_fp8 if cache.element_size() == 1 else tuning().attention
    if torch.float32 in (dtype, cache.dtype):  # twice the bytes, in the same shared memory
        tile = replace(tile, keys=16, stages=1)
    programs = tokens * triton.cdiv(heads, _HEADS)
    wanted_splits = max(1, min(tile.resident * compute_units() // programs, _MAX_SPLITS))
    span = triton.cdiv(width, wanted_splits * tile.keys) * tile.keys
    splits = triton.cdiv(width, span)
    split_rows = tokens * heads if splits > 1 else 0
    parts = torch.empty(split_rows, splits, value_dim, dtype=torch.float32, device=q.device)
    part_masses = torch.empty(split_rows, splits, dtype=torch.float32, device=q.device)

    host_scale = 1.0 if isinstance(kv_scale, torch.Tensor) else float(kv_scale)
    _attend[programs, splits](
        q,
        cache,
        slots,
        kv_scale if isinstance(kv_scale, torch.Tensor) else None,
        out,
        parts,
        part_masses,
        scale * host_scale * math.log2(math.e),
        host_scale,
        *q.stride()[:2],
        *cache.stride()[:2],
        slots.stride(0),
        *out.stride()[:2],
        width,
        span,
        HEADS=heads,
        VALUE=value_dim,
        ROPE=rope_dim,
        PIECE=min(value_dim, tile.piece),
        BLOCK_SIZE=cache.shape[1],
        TILE_HEADS=_HEADS,
        TILE_KEYS=tile.keys,
        # fp8 widens to fp16 in one instruction, and to bf16 in several.
        DOT=dot_type(torch.float16 if cache.element_size() == 1 and dtype.itemsize == 2 else dtype),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    # With nothing to merge the grid is empty, but the kernel is compiled: not at the first small batch.
    merge_dims = min(value_dim, _MERGE_DIMS)
    _merge[split_rows, value_dim // merge_dims](
        parts,
        part_masses,
        out,
        *out.stride()[:2],
        splits,
        HEADS=heads,
        VALUE=value_dim,
        MAX_SPLITS=_MAX_SPLITS,
        TILE_DIMS=merge_dims,
        num_warps=1,
    )
    return out
