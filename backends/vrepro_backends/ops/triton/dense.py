"""One kernel for causal attention over a paged cache, with queries as the rows of both products.

A program takes the heads of one group for a few neighbouring tokens, so it reads each key once for all of
them. Tiles ignore the borders between requests: a tile that holds several serves them one after another.
"""

import math
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from vrepro_backends.ops.triton.ragged import Sequences, find_request
from vrepro_backends.ops.triton.splits import FLOOR, Splits, own_keys
from vrepro_backends.ops.triton.target import DenseTile, dot_type, split_scale

_LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class Softmax:
    """How products become weights, and cached rows true values."""

    scale: float
    k_scale: torch.Tensor | float
    v_scale: torch.Tensor | float
    causal: bool = True
    window: int | None = None
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None


@triton.jit
def _load_rows(vectors: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """The vectors at these addresses, one a row, padded with zeros. No `mask` means all of them."""
    dims = tl.arange(0, PADDED)[None, :]
    if mask is None and DIM == PADDED:
        rows = tl.load(vectors[:, None] + dims)
    elif mask is None:
        rows = tl.load(vectors[:, None] + dims, mask=dims < DIM, other=0.0)
    else:
        rows = tl.load(vectors[:, None] + dims, mask=mask[:, None] & (dims < DIM), other=0.0)
    return rows


@triton.jit(
    do_not_specialize=["table_stride", "width", "requests", "first_token", "tokens"],
    do_not_specialize_on_alignment=["block_table", "query_starts", "seq_lens", "k_scale", "v_scale", "sinks"],
)
def _attend_rows(
    q: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    block_table: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_masses: tl.tensor,
    score_scale: tl.tensor,
    value_scale: tl.tensor,
    soft_cap: tl.tensor,
    window: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    key_block_stride: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_block_stride: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    table_stride: tl.tensor,
    out_stride: tl.tensor,
    out_head_stride: tl.tensor,
    width: tl.tensor,
    requests: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    DOT: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Without a `value_cache` this is MLA: a key is its value, and then `ROPE` more dims."""
    head_tiles: tl.constexpr = (GROUP_HEADS + TILE_HEADS - 1) // TILE_HEADS
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # later tokens see more keys: start them first
    group = (program // head_tiles % GROUPS).to(tl.int64)
    token = first_token + program // (head_tiles * GROUPS) * TILE_TOKENS
    tile_stop = tl.minimum(token + TILE_TOKENS, tokens)
    rows, lanes = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_KEYS)
    row_tokens, in_group = token + rows // TILE_HEADS, program % head_tiles * TILE_HEADS + rows % TILE_HEADS
    heads, real = group * GROUP_HEADS + in_group, (row_tokens < tile_stop) & (in_group < GROUP_HEADS)

    q += row_tokens.to(tl.int64) * q_stride + heads * q_head_stride
    queries = _load_rows(q, real, DIM, PADDED_DIM).to(DOT)
    if ROPE:
        rope_queries = _load_rows(q + DIM, real, ROPE, ROPE).to(DOT)
    key_cache += group * key_head_stride
    if value_cache is not None:
        value_cache += group * value_head_stride
    if k_scale is not None:
        score_scale *= tl.load(k_scale).to(tl.float32)
    if v_scale is not None:
        value_scale *= tl.load(v_scale).to(tl.float32)

    while token < tile_stop:
        request, end, length = find_request(query_starts, seq_lens, requests, token)
        table = block_table + request * table_stride
        positions, lowest = row_tokens - end + length, token - end + length
        oldest = 0 if window is None else tl.maximum(lowest - window + 1, 0)
        newest = tl.minimum(end, tile_stop) - end + length if CAUSAL else length
        first, stop = own_keys(oldest // TILE_KEYS * TILE_KEYS, tl.minimum(newest, width), TILE_KEYS)

        peak, mass = tl.full([TILE_ROWS], FLOOR, tl.float32), tl.zeros([TILE_ROWS], tl.float32)
        if sinks is not None:  # a sink is a key with no value, which only the first split counts
            counted = real & (tl.program_id(1) == 0)
            peak = tl.maximum(
                tl.load(sinks + heads, mask=counted, other=-float("inf")).to(tl.float32) * _LOG2_E, FLOOR
            )
            mass = (peak > FLOOR).to(tl.float32)
        mixed = tl.zeros([TILE_ROWS, PADDED_VALUE], tl.float32)

        # A prefill first takes the tiles that every row sees whole, which need no masks.
        for masked in tl.static_range(0 if TILE_TOKENS > 1 and window is None else 1, 2):
            last = (
                stop if masked else tl.maximum(tl.minimum(lowest + 1, stop) // TILE_KEYS * TILE_KEYS, first)
            )
            if AHEAD:
                upcoming = tl.load(table + (first + lanes) // BLOCK_SIZE, mask=first + lanes < stop, other=0)
            for start in tl.range(first, last, TILE_KEYS):
                columns = start + lanes
                if AHEAD:
                    blocks = upcoming.to(tl.int64)
                    upcoming = tl.load(
                        table + (columns + TILE_KEYS) // BLOCK_SIZE, mask=columns + TILE_KEYS < stop, other=0
                    )
                else:
                    blocks = tl.load(table + columns // BLOCK_SIZE, mask=columns < stop, other=0).to(tl.int64)
                # Blocks behind a window have been given away, and may hold anything.
                seen = (columns >= oldest) & (columns < stop) if masked else None
                key_rows = key_cache + (blocks * key_block_stride + columns % BLOCK_SIZE * key_stride)
                keys = _load_rows(key_rows, seen, DIM, PADDED_DIM).to(DOT)
                scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
                if ROPE:
                    rope_keys = _load_rows(key_rows + DIM, seen, ROPE, ROPE).to(DOT)
                    scores = tl.dot(rope_queries, tl.trans(rope_keys), scores, input_precision="ieee")
                if value_cache is None:
                    values = keys
                else:
                    offsets = blocks * value_block_stride + columns % BLOCK_SIZE * value_stride
                    values = _load_rows(value_cache + offsets, seen, VALUE, PADDED_VALUE).to(DOT)

                scores *= score_scale
                if soft_cap is not None:  # the cap times tanh, with both in units of log2
                    scores = soft_cap - 2 * soft_cap / (tl.exp2(scores * (2 * _LOG2_E / soft_cap)) + 1)
                if masked:
                    distance = positions[:, None] - columns[None, :]
                    visible = ((columns >= oldest) & (columns < stop))[None, :]
                    if CAUSAL:
                        visible &= distance >= 0
                    if window is not None:
                        visible &= distance < window
                    scores = tl.where(visible, scores, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, axis=1))
                decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
                mass, peak = mass * decay + tl.sum(weights, axis=1), new_peak
                mixed = tl.dot(weights.to(DOT), values, mixed * decay[:, None], input_precision="ieee")
            first = last

        mass, dims = tl.maximum(mass, 1e-30), tl.arange(0, PADDED_VALUE)[None, :]
        mixed *= (value_scale / mass)[:, None]
        own = real & (row_tokens >= token) & (row_tokens < end)
        if parts is None or tl.num_programs(1) == 1:
            vectors = out + row_tokens.to(tl.int64) * out_stride + heads * out_head_stride
            tl.store(vectors[:, None] + dims, mixed, mask=own[:, None] & (dims < VALUE))
        else:
            part = (row_tokens * (GROUPS * GROUP_HEADS) + heads) * tl.num_programs(1) + tl.program_id(1)
            tl.store(parts + part[:, None] * VALUE + dims, mixed, mask=own[:, None] & (dims < VALUE))
            tl.store(part_masses + part, peak + tl.log2(mass), mask=own)
        token = end


def _padded(dim: int) -> int:
    return max(16, triton.next_power_of_2(dim))


def _fitted(tile: DenseTile, row_bytes: int) -> DenseTile:
    """The tile for wider rows than it was chosen for, in the same registers and shared memory."""
    if (shrink := row_bytes // tile.row_bytes) <= 1:
        return tile
    keys, rows = max(tile.keys // shrink, 16), max(tile.rows // shrink, 16)
    return replace(tile, keys=keys, rows=rows, warps=4, stages=tile.stages if tile.keys >= 16 * shrink else 1)


def attend(
    q: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor | None,
    sequences: Sequences,
    softmax: Softmax,
    out: torch.Tensor,
    tile: DenseTile,
    prefill_from: int | None = None,
) -> None:
    """Attend as a decode, each token alone with its keys split; or as a prefill, from that token on."""
    tokens, heads, dim = q.shape
    block_size, groups, value_dim = key_cache.shape[1], key_cache.shape[2], out.shape[2]
    rope_dim = dim - value_dim if value_cache is None else 0
    dtype = q.dtype if q.element_size() > 1 else torch.bfloat16
    tile = _fitted(
        tile, _padded(max(dim - rope_dim, value_dim)) * max(dtype.itemsize, key_cache.element_size())
    )
    tile_heads, first_token = min(heads // groups, tile.rows), prefill_from or 0
    tile_tokens = 1 if prefill_from is None else tile.rows // tile_heads
    programs = (
        triton.cdiv(tokens - first_token, tile_tokens) * groups * triton.cdiv(heads // groups, tile_heads)
    )
    width, splits = sequences.block_table.shape[1] * block_size, None
    if prefill_from is None:
        key_tiles = triton.cdiv(min(width, softmax.window or width), tile.keys)
        splits = Splits.to_fill_gpu(out, programs, tile.resident, key_tiles)

    (k_scale, host_k_scale), (v_scale, host_v_scale) = map(split_scale, (softmax.k_scale, softmax.v_scale))
    _attend_rows[programs, splits.number if splits else 1](
        q,
        key_cache,
        value_cache,
        *sequences,
        k_scale,
        v_scale,
        softmax.sinks,
        out,
        *(splits or (None, None)),
        softmax.scale * host_k_scale * _LOG2_E.value,
        host_v_scale,
        softmax.soft_cap * _LOG2_E.value if softmax.soft_cap else None,
        softmax.window or None,
        *q.stride()[:2],
        *key_cache.stride()[:3],
        *(key_cache if value_cache is None else value_cache).stride()[:3],
        sequences.block_table.stride(0),
        *out.stride()[:2],
        width,
        sequences.requests,
        first_token,
        tokens,
        GROUPS=groups,
        GROUP_HEADS=heads // groups,
        DIM=dim - rope_dim,
        PADDED_DIM=_padded(dim - rope_dim),
        ROPE=rope_dim,
        VALUE=value_dim,
        PADDED_VALUE=_padded(value_dim),
        BLOCK_SIZE=block_size,
        CAUSAL=softmax.causal,
        TILE_ROWS=tile.rows,
        TILE_TOKENS=tile_tokens,
        TILE_HEADS=tile_heads,
        TILE_KEYS=tile.keys,
        DOT=dot_type(dtype),
        AHEAD=tile.ahead,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits:
        splits.merge_into(out)
