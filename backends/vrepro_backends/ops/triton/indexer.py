"""The twins of `ops.indexer`. Their top-k comes in rising order of position, not best first.

They also take MXFP4 keys: bytes `[N, D / 2]` of two e2m1 values, low nibble first, with bytes `[N, D / 32]`
of e8m0 scales. An MXFP4 cache is `[blocks, block_size, D / 2 + D / 32]` and is laid out as `ops.index_cache`
is: a block's keys, in tiles of 16 keys by 16 bytes if shuffled, then its scales.
"""

import torch
from triton import cdiv

from vrepro_backends.ops.index_cache import TILE
from vrepro_backends.ops.tiling import spans
from vrepro_backends.ops.triton.group_topk import room_for_maxima, select_by_groups
from vrepro_backends.ops.triton.index_logits import MXFP4_GROUP, Keys, score
from vrepro_backends.ops.triton.split_topk import select_split
from vrepro_backends.ops.triton.target import compute_units, tuning
from vrepro_backends.ops.triton.topk import select

WORKSPACE_BYTES = 256 << 20  # the most that `indexer_topk` allocates
_MOST_SPLIT_ROWS = 16  # with more, a program for each row is quicker


def _plain_keys(q: torch.Tensor, k: torch.Tensor, k_scales: torch.Tensor) -> Keys:
    dim = q.shape[-1]
    values, scales = (dim // 2, dim // MXFP4_GROUP) if k.dtype == torch.uint8 else (dim, 1)
    if k.shape[1] != values or k_scales.numel() != len(k) * scales:
        raise ValueError(
            f"For a head size of {dim}, {k.dtype} keys need {values} entries and {scales} scales each, "
            f"but the keys are {tuple(k.shape)} and their scales {tuple(k_scales.shape)}."
        )
    return Keys(k, k_scales.reshape(len(k), scales))


def _paged_keys(q: torch.Tensor, cache: torch.Tensor, block_table: torch.Tensor, shuffled: bool) -> Keys:
    dim, block_size = q.shape[-1], cache.shape[1]
    if shuffled and block_size % TILE:
        raise ValueError(f"A shuffled cache needs a block size that {TILE} divides, not {block_size}.")
    if cache.shape[-1] == dim // 2 + dim // MXFP4_GROUP:
        key_bytes, key_dtype, scale_dtype = dim // 2, torch.uint8, torch.uint8
    elif cache.shape[-1] == dim + 4 and q.element_size() == 1:
        key_bytes, key_dtype, scale_dtype = dim, q.dtype, torch.float32
    else:
        raise ValueError(
            f"A cache of {cache.shape[-1]} bytes a key does not suit {q.dtype} queries of size {dim}: "
            f"fp8 keys take {dim + 4} bytes and fp8 queries, MXFP4 keys {dim // 2 + dim // MXFP4_GROUP}."
        )
    blocks = cache.view(torch.uint8).view(len(cache), -1)
    values, scales = blocks.tensor_split([block_size * key_bytes], dim=1)
    return Keys(values.view(key_dtype), scales.view(scale_dtype), block_table, block_size, shuffled)


def indexer_logits(
    q: torch.Tensor,
    k: torch.Tensor,
    k_scales: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
) -> torch.Tensor:
    out = torch.full((len(q), len(k)), -torch.inf, dtype=torch.float32, device=q.device)
    score(q, _plain_keys(q, k, k_scales), weights, starts, ends, out)
    return out


def topk_per_row(
    logits: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    if len(out) < compute_units():
        return select_split(logits, logits.shape[1], starts, ends, out, tuning().split_topk)
    return select(logits, logits.shape[1], starts, ends, out, tuning().topk)


def indexer_topk(
    q: torch.Tensor,
    k: torch.Tensor,
    k_scales: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    out: torch.Tensor,
) -> torch.Tensor:
    keys = _plain_keys(q, k, k_scales)
    width = 16 * (len(k) // 16 + 1)  # aligned rows, whatever the number of keys
    pieces = cdiv(len(q), max(1, WORKSPACE_BYTES // (4 * width)))
    rows_at_once = cdiv(len(q), max(pieces, 1))  # equal pieces: a short last one would leave the GPU idle
    workspace = torch.empty(rows_at_once, width, dtype=torch.float32, device=q.device)
    for rows in spans(len(q), rows_at_once):
        score(q[rows], keys, weights[rows], starts[rows], ends[rows], workspace)
        select(workspace, len(k), starts[rows], ends[rows], out[rows], tuning().topk)
    return out


def paged_indexer_logits(
    q: torch.Tensor,
    cache: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    block_table: torch.Tensor,
    out: torch.Tensor,
    shuffled: bool,
) -> torch.Tensor:
    if len(out) < len(q):
        raise ValueError(f"`out` has {len(out)} rows for {len(q)} queries: it needs one for each.")
    score(q, _paged_keys(q, cache, block_table, shuffled), weights, None, lengths, out)
    return out


def paged_indexer_topk(
    q: torch.Tensor,
    cache: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    block_table: torch.Tensor,
    workspace: torch.Tensor,
    out: torch.Tensor,
    shuffled: bool,
) -> torch.Tensor:
    width = min(block_table.shape[1] * cache.shape[1], workspace.shape[1])
    for rows in spans(len(q), len(workspace)):
        ends, chosen, maxima = lengths[rows], out[rows], room_for_maxima(width, out[rows])
        keys = _paged_keys(q, cache, block_table[rows], shuffled)
        score(q[rows], keys, weights[rows], None, ends, workspace, maxima)
        # One of the two gets no rows, which still compiles it.
        split = len(chosen) if len(chosen) <= _MOST_SPLIT_ROWS else 0
        select_split(workspace, width, None, ends, chosen[:split], tuning().split_topk)
        select_by_groups(workspace, maxima, width, ends, chosen[split:], tuning().group_topk)
    return out
