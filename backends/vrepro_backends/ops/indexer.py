"""The indexer of sparse attention: score every visible key for each query, and keep the best.

A logit is the sum over heads of `weight * relu(q . k)`, times the key's scale, which is positive.
"""

import torch

from vrepro_backends.ops.index_cache import read_blocks
from vrepro_backends.ops.tiling import largest, smallest, spans, tile_floats

_QUERY_ROWS = 64  # scored together, so that each key is read once for many queries


def _score(q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
    """Unscaled logits of `q [R, H, D]` against fp32 `keys [N, D]` into `out [R, N]`."""
    flat, weights = q.float().flatten(0, 1), weights.float()[:, None]
    for columns in spans(len(keys), tile_floats(q.device) // len(flat)):
        per_head = (flat @ keys[columns].T).relu_().unflatten(0, q.shape[:2])
        out[:, columns] = (weights @ per_head)[:, 0]


def _visible_logits(
    q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor
) -> tuple[torch.Tensor, slice]:
    """Logits over just the columns that any of these few queries sees, and which columns those are."""
    first = min(smallest(starts), len(keys))
    seen = slice(first, max(largest(ends, len(keys)), first))
    logits = torch.empty(len(q), seen.stop - first, dtype=torch.float32, device=q.device)
    _score(q, keys[seen], weights, logits)
    return _hide(logits, starts - first, ends - first), seen


def _hide(logits: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Put -inf outside each row's `[start, end)`, touching only the columns where rows differ."""
    width = logits.shape[1]
    head, tail = largest(starts, width), min(smallest(ends), width)
    logits[:, :head].masked_fill_(torch.arange(head, device=logits.device) < starts[:, None], -torch.inf)
    columns = torch.arange(tail, width, device=logits.device)
    logits[:, tail:].masked_fill_(columns >= ends[:, None], -torch.inf)
    return logits


def _best(logits: torch.Tensor, starts: torch.Tensor, out: torch.Tensor) -> None:
    values, columns = logits.topk(min(out.shape[1], logits.shape[1]), dim=1)
    out.fill_(-1)
    out[:, : columns.shape[1]] = (columns - starts[:, None]).masked_fill_(values == -torch.inf, -1)


def indexer_logits(
    q: torch.Tensor,
    k: torch.Tensor,
    k_scales: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
) -> torch.Tensor:
    """All fp32 logits `[M, N]` of `q [M, H, D]`, `k [N, D]`, `k_scales [N]` and `weights [M, H]`.

    Row `m` sees the keys `[starts[m], ends[m])`; the others get -inf.
    """
    keys = k.float() * k_scales.reshape(-1, 1)
    out = torch.full((len(q), len(k)), -torch.inf, dtype=torch.float32, device=q.device)
    for rows in spans(len(q), _QUERY_ROWS):
        logits, seen = _visible_logits(q[rows], keys, weights[rows], starts[rows], ends[rows])
        out[rows, seen] = logits
    return out


def topk_per_row(
    logits: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    """Fill `out [M, K]` with the best columns of each row's `[start, end)`, counted from its start.

    They come best first, then -1. What `logits` holds outside a row's range does not matter.
    """
    for rows in spans(len(out), _QUERY_ROWS):
        first = smallest(starts[rows])
        visible = logits[rows, first : largest(ends[rows], logits.shape[1])].clone()
        _best(_hide(visible, starts[rows] - first, ends[rows] - first), starts[rows] - first, out[rows])
    return out


def indexer_topk(
    q: torch.Tensor,
    k: torch.Tensor,
    k_scales: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    out: torch.Tensor,
) -> torch.Tensor:
    """`topk_per_row` of `indexer_logits`, holding the logits of only a few queries at a time."""
    keys = k.float() * k_scales.reshape(-1, 1)
    for rows in spans(len(q), _QUERY_ROWS):
        logits, seen = _visible_logits(q[rows], keys, weights[rows], starts[rows], ends[rows])
        _best(logits, starts[rows] - seen.start, out[rows])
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
    """Logits of fp8 `q [M, H, D]` over an `index_cache`, into `out [M, longest context allowed]`.

    Row `m` sees the first `lengths[m]` keys of `block_table[m]`. Beyond them `out` is unspecified, so
    that a workspace for a million tokens costs only what is used. Safe under graph capture.
    """
    block_size = cache.shape[1]
    width = largest(lengths, min(out.shape[1], block_table.shape[1] * block_size))
    blocks_at_once = tile_floats(q.device) // (max(len(q), 1) * block_size * q.shape[-1])
    queries, weights = q.float(), weights.float()[:, None]
    for blocks in spans(-(-width // block_size), blocks_at_once):
        keys, scales = read_blocks(cache, block_table[:, blocks].clamp(min=0), shuffled, q.dtype)
        logits = (weights @ (queries @ keys.float().mT).relu_())[:, 0] * scales
        first, stop = blocks.start * block_size, min(blocks.stop * block_size, width)
        out[: len(q), first:stop] = logits[:, : stop - first]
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
    """`topk_per_row` of `paged_indexer_logits`, for as many rows at a time as `workspace` has."""
    for rows in spans(len(q), len(workspace)):
        paged_indexer_logits(
            q[rows], cache, weights[rows], lengths[rows], block_table[rows], workspace, shuffled
        )
        topk_per_row(workspace, torch.zeros_like(lengths[rows]), lengths[rows], out[rows])
    return out
