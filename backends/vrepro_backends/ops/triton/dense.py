"""One kernel for causal attention over a paged cache, with queries as the rows of both products.

A program takes the heads of one group for a few neighbouring tokens, so it reads each key once for all of
them. Tiles ignore the borders between requests: a tile that holds several serves them one after another.
Where the tiles are too few to fill the GPU, several programs split the keys of each.
"""

# The kernel grows tuples in unrolled loops, as Triton has no lists that grow.
# mypy: disable-error-code="assignment"

import math
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from vrepro_backends.ops.triton.ragged import Sequences, find_request
from vrepro_backends.ops.triton.splits import FLOOR, Splits, own_keys
from vrepro_backends.ops.triton.target import DenseTile, dot_type, split_scale

_PIECE = 64  # dims in one load
_QUERY_BYTES = 32 << 10  # the most queries whose results fit in the registers of four warps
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
def _load_rows(
    vectors: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, PIECE: tl.constexpr, DOT: tl.constexpr
) -> tl.tuple:
    """The vectors at these addresses, one a row, in pieces padded with zeros.

    With narrow pieces a thread loads from few rows, and so keeps few addresses in its registers.
    """
    pieces = ()
    for first in tl.static_range(0, DIM, PIECE):
        dims = first + tl.arange(0, PIECE)[None, :]
        pieces += (tl.load(vectors[:, None] + dims, mask=mask[:, None] & (dims < DIM), other=0.0).to(DOT),)
    return pieces


@triton.jit
def _store_rows(
    vectors: tl.tensor, pieces: tl.tuple, norm: tl.tensor, mask: tl.tensor, DIM: tl.constexpr
) -> None:
    for piece in tl.static_range(len(pieces)):
        dims = piece * pieces[0].shape[1] + tl.arange(0, pieces[0].shape[1])[None, :]
        tl.store(vectors[:, None] + dims, pieces[piece] * norm[:, None], mask=mask[:, None] & (dims < DIM))


@triton.jit(
    do_not_specialize=["table_stride", "width", "requests", "first_token", "tokens", "tile_tokens"],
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
    tile_tokens: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PIECE: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_PIECE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    DOT: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Without a `value_cache` this is MLA: a key is its value, and then `ROPE` more dims."""
    head_tiles: tl.constexpr = (GROUP_HEADS + TILE_HEADS - 1) // TILE_HEADS
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # later tokens see more keys: start them first
    group = (program // head_tiles % GROUPS).to(tl.int64)
    token = first_token + program // (head_tiles * GROUPS) * tile_tokens
    tile_stop = tl.minimum(token + tile_tokens, tokens)
    rows, lanes = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_KEYS)
    row_tokens, in_group = token + rows // TILE_HEADS, program % head_tiles * TILE_HEADS + rows % TILE_HEADS
    heads, real = group * GROUP_HEADS + in_group, (row_tokens < tile_stop) & (in_group < GROUP_HEADS)

    q += row_tokens.to(tl.int64) * q_stride + heads * q_head_stride
    queries = _load_rows(q, real, DIM, PIECE, DOT)
    if ROPE:
        queries += _load_rows(q + DIM, real, ROPE, ROPE, DOT)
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
        mixed = ()
        for _ in tl.static_range(0, VALUE, VALUE_PIECE):
            mixed += (tl.zeros([TILE_ROWS, VALUE_PIECE], tl.float32),)

        if AHEAD:
            upcoming = tl.load(table + (first + lanes) // BLOCK_SIZE, mask=first + lanes < stop, other=0)
        for start in range(first, stop, TILE_KEYS):
            columns = start + lanes
            if AHEAD:
                blocks, later = upcoming.to(tl.int64), columns + TILE_KEYS
                upcoming = tl.load(table + later // BLOCK_SIZE, mask=later < stop, other=0)
            else:
                blocks = tl.load(table + columns // BLOCK_SIZE, mask=columns < stop, other=0).to(tl.int64)
            # Blocks behind a window have been given away, and may hold anything.
            seen = (columns >= oldest) & (columns < stop)
            key_rows = key_cache + (blocks * key_block_stride + columns % BLOCK_SIZE * key_stride)
            keys = _load_rows(key_rows, seen, DIM, PIECE, DOT)
            values = keys
            if ROPE:
                keys += _load_rows(key_rows + DIM, seen, ROPE, ROPE, DOT)
            # Triton shares a product's keys between warps only if no other product takes its result. So the
            # pieces are summed outside `tl.dot`, and the branch below hides the product with the values.
            scores = tl.zeros([TILE_ROWS, TILE_KEYS], tl.float32)
            for piece in tl.static_range(len(keys)):
                scores += tl.dot(queries[piece], tl.trans(keys[piece]), input_precision="ieee") * score_scale
            if value_cache is not None:
                offsets = blocks * value_block_stride + columns % BLOCK_SIZE * value_stride
                values = _load_rows(value_cache + offsets, seen, VALUE, VALUE_PIECE, DOT)

            if soft_cap is not None:  # the cap times tanh, with both in units of log2
                scores = soft_cap - 2 * soft_cap / (tl.exp2(scores * (2 * _LOG2_E / soft_cap)) + 1)
            if window is not None or start + TILE_KEYS > tl.minimum(lowest + 1, stop):  # else all see all
                distance, visible = positions[:, None] - columns[None, :], seen[None, :]
                if CAUSAL:
                    visible &= distance >= 0
                if window is not None:
                    visible &= distance < window
                scores = tl.where(visible, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, axis=1))
            decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
            mass, peak = mass * decay + tl.sum(weights, axis=1), new_peak
            weights, updated = weights.to(DOT), ()
            for piece in tl.static_range(len(mixed)):
                kept = mixed[piece] * decay[:, None]
                updated += (tl.dot(weights, values[piece], kept, input_precision="ieee"),)
            mixed = updated

        mass = tl.maximum(mass, 1e-30)
        own = real & (row_tokens >= token) & (row_tokens < end)
        if tl.num_programs(1) == 1:
            vectors = out + row_tokens.to(tl.int64) * out_stride + heads * out_head_stride
            _store_rows(vectors, mixed, value_scale / mass, own, VALUE)
        else:
            part = (row_tokens - first_token) * (GROUPS * GROUP_HEADS) + heads
            part = part * tl.num_programs(1) + tl.program_id(1)
            _store_rows(parts + part * VALUE, mixed, value_scale / mass, own, VALUE)
            tl.store(part_masses + part, peak + tl.log2(mass), mask=own)
        token = end


def _padded(dim: int) -> int:
    return max(16, triton.next_power_of_2(dim))


def _fitted(tile: DenseTile, row_bytes: int) -> DenseTile:
    """The tile for wider rows than it was chosen for, in the same registers and shared memory."""
    if (shrink := row_bytes // tile.row_bytes) <= 1:
        return tile
    keys, rows = max(tile.keys // shrink, 16), max(min(tile.rows, _QUERY_BYTES // row_bytes), 16)
    return replace(tile, keys=keys, rows=rows, warps=4, stages=tile.stages if tile.keys >= 16 * shrink else 1)


def attend(
    q: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor | None,
    sequences: Sequences,
    softmax: Softmax,
    out: torch.Tensor,
    tile: DenseTile,
    tokens: range,
    request_tokens: int | None = None,
) -> None:
    """Attend for these `tokens` of `q`. A tile takes at most `request_tokens`, to end with a request."""
    _, heads, dim = q.shape
    block_size, groups, value_dim = key_cache.shape[1], key_cache.shape[2], out.shape[2]
    rope_dim = dim - value_dim if value_cache is None else 0
    dtype = q.dtype if q.element_size() > 1 else torch.bfloat16
    tile = _fitted(
        tile, _padded(max(dim - rope_dim, value_dim)) * max(dtype.itemsize, key_cache.element_size())
    )
    tile_heads = min(heads // groups, tile.rows)
    tile_tokens = min(tile.rows // tile_heads, request_tokens or tile.rows)
    programs = triton.cdiv(len(tokens), tile_tokens) * groups * triton.cdiv(heads // groups, tile_heads)
    width = sequences.block_table.shape[1] * block_size
    key_tiles = triton.cdiv(min(width, softmax.window or width), tile.keys)
    written = out[tokens.start : tokens.stop]
    splits = Splits.to_fill_gpu(written, programs, tile.resident, key_tiles)

    (k_scale, host_k_scale), (v_scale, host_v_scale) = map(split_scale, (softmax.k_scale, softmax.v_scale))
    _attend_rows[programs, splits.number](
        q,
        key_cache,
        value_cache,
        *sequences,
        k_scale,
        v_scale,
        softmax.sinks,
        out,
        *splits,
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
        tokens.start,
        tokens.stop,
        tile_tokens,
        GROUPS=groups,
        GROUP_HEADS=heads // groups,
        DIM=dim - rope_dim,
        PIECE=min(_padded(dim - rope_dim), _PIECE),
        ROPE=rope_dim,
        VALUE=value_dim,
        VALUE_PIECE=min(_padded(value_dim), _PIECE),
        BLOCK_SIZE=block_size,
        CAUSAL=softmax.causal,
        TILE_ROWS=tile.rows,
        TILE_HEADS=tile_heads,
        TILE_KEYS=tile.keys,
        DOT=dot_type(dtype),
        AHEAD=tile.ahead,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    splits.merge_into(written)
