"""Dense attention over ragged batches, with keys in hand or in a paged cache. Plain MLA is a case of it.

These read the sequence lengths on the host, so they cannot be captured in a graph.
"""

import itertools

import torch

from vrepro_backends.ops.paging import read_slots
from vrepro_backends.ops.tiling import spans, tile_floats

_MIN_QUERY_ROWS = 16  # fewer would read all the keys again for too little work


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    causal: bool = True,
    window: int | None = None,
    soft_cap: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """One sequence: `q [Q, H, D]`, `k [N, G, D]`, `v [N, G, V]`, where G divides H.

    The queries are the last Q positions; `window` counts the query's own. Gives the fp32 output
    `[Q, H, V]` and log-sum-exp `[Q, H]`: zeros and -inf for a query that sees no key.
    """
    (queries, heads, _), (keys, groups, _) = q.shape, k.shape
    out = torch.zeros(queries, heads, v.shape[-1], dtype=torch.float32, device=q.device)
    lse = torch.full((queries, heads), -torch.inf, dtype=torch.float32, device=q.device)
    if keys == 0:
        return out, lse
    k, v = k.float().transpose(0, 1), v.float().transpose(0, 1)
    past = keys - queries
    step = max(tile_floats(q.device) // (heads * keys), _MIN_QUERY_ROWS)

    for rows in spans(queries, step, start=max(-past, 0) if causal else 0):
        first = max(past + rows.start - window + 1, 0) if window else 0
        seen = slice(first, past + rows.stop if causal else keys)
        grouped = (q[rows].float() * scale).unflatten(1, (groups, -1)).transpose(0, 1)  # [G, R, H/G, D]
        scores = (grouped.flatten(1, 2) @ k[:, seen].mT).unflatten(1, grouped.shape[1:3])
        if soft_cap:
            scores.div_(soft_cap).tanh_().mul_(soft_cap)
        positions = torch.arange(past + rows.start, past + rows.stop, device=q.device)
        distance = positions[:, None, None] - torch.arange(seen.start, seen.stop, device=q.device)
        if causal:
            scores.masked_fill_(distance < 0, -torch.inf)
        if window:
            scores.masked_fill_(distance >= window, -torch.inf)
        weights = scores.softmax(dim=-1)
        mixed = (weights.flatten(1, 2) @ v[:, seen]).unflatten(1, grouped.shape[1:3])
        out[rows] = mixed.transpose(0, 1).flatten(1, 2)
        # The largest weight is exp(largest score - lse), which saves a second pass of exp.
        lse[rows] = (scores.amax(dim=-1) - weights.amax(dim=-1).log()).transpose(0, 1).flatten(1)
    return out, lse


def _sequences(starts: torch.Tensor) -> list[slice]:
    return [slice(*bounds) for bounds in itertools.pairwise(starts.tolist())]


def ragged_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_starts: torch.Tensor,
    key_starts: torch.Tensor,
    scale: float,
    causal: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`attend` over sequences laid end to end; each `*_starts` is `[sequences + 1]`.

    Gives the output `[T, H, V]` in q's dtype and the fp32 log-sum-exp `[T, H]`.
    """
    out = q.new_zeros(*q.shape[:2], v.shape[-1])
    lse = torch.full(q.shape[:2], -torch.inf, dtype=torch.float32, device=q.device)
    for rows, keys in zip(_sequences(query_starts), _sequences(key_starts), strict=True):
        out[rows], lse[rows] = attend(q[rows], k[keys], v[keys], scale, causal)
    return out, lse


def paged_attention(
    q: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    query_starts: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float,
    *,
    causal: bool = True,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: torch.Tensor | None = None,
    k_scale: torch.Tensor | float = 1.0,
    v_scale: torch.Tensor | float = 1.0,
    decode_tokens: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`attend` for a ragged batch `q [T, H, D]` whose keys, the new ones too, are in the caches.

    The caches are `[blocks, block_size, G, D or V]`, in any float dtype; `*_scale` times a row is its
    true value. Sequence `i` has the queries from `query_starts[i]` on and `seq_lens[i]` keys. Tokens
    after the last sequence get zeros. Each of `sinks [H]` is the score of one more key, whose value is zero.
    `decode_tokens` tells a kernel how many leading tokens have few queries beside them; it changes no result.
    """
    out = q.new_zeros(*q.shape[:2], value_cache.shape[-1]) if out is None else out.zero_()
    block_size = key_cache.shape[1]
    for rows, length, blocks in zip(_sequences(query_starts), seq_lens.tolist(), block_table, strict=False):
        positions = torch.arange(length, device=q.device)
        slots = blocks[positions // block_size].long() * block_size + positions % block_size
        k = read_slots(key_cache, slots).float().mul_(k_scale)
        v = read_slots(value_cache, slots).float().mul_(v_scale)
        mixed, lse = attend(q[rows], k, v, scale, causal, window, soft_cap)
        out[rows] = mixed if sinks is None else mixed * (lse - sinks).sigmoid().nan_to_num()[..., None]
    return out


def paged_mla(
    q: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    query_starts: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float,
    value_dim: int = 512,
    kv_scale: torch.Tensor | float = 1.0,
    *,
    decode_tokens: int | None = None,
) -> torch.Tensor:
    """Causal MLA in the latent space: one shared head, whose value is the start of its key.

    `q` is `[T, H, D]` and `cache` is `[blocks, block_size, D]`. Gives `[T, H, value_dim]`.
    """
    keys = cache[:, :, None]
    values = keys[..., :value_dim]
    return paged_attention(
        q, keys, values, block_table, query_starts, seq_lens, scale, k_scale=kv_scale, v_scale=kv_scale
    )
