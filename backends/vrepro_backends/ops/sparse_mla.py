"""Sparse MLA: each query attends to its own short list of cached latent vectors."""

import torch

from vrepro_backends.ops.paging import read_slots
from vrepro_backends.ops.tiling import spans, tile_floats


def sparse_mla(
    q: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
    value_dim: int = 512,
    kv_scale: torch.Tensor | float = 1.0,
    out: torch.Tensor | None = None,
    *,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention of `q [T, H, D]` over the rows `slots [T, K]` of `cache`, as `[T, H, value_dim]`.

    `cache` is `[slots, D]` or `[blocks, block_size, D]`, in any float dtype, and `kv_scale` times a row
    is its true value. All heads share a row: the whole of it is the key and its first `value_dim`
    entries are the value. Negative slots are skipped wherever they stand, and a query with none left
    gives zeros. Prefill and decode are the same call, and it is safe under graph capture. `sinks [H]`
    gives each head one more score, whose value is zero.
    """
    tokens, heads, dim = q.shape
    if cache.dim() == 2:
        cache = cache[:, None]
    if out is None:
        dtype = q.dtype if q.element_size() > 1 else torch.bfloat16
        out = torch.empty(tokens, heads, value_dim, dtype=dtype, device=q.device)
    if slots.shape[1] == 0:
        return out.zero_()

    for rows in spans(tokens, tile_floats(q.device) // (slots.shape[1] * dim)):
        skipped = slots[rows] < 0
        # A skipped entry reads a row that the query uses anyway: an unwritten one may hold NaN.
        filler = slots[rows].amax(dim=1, keepdim=True)
        latent = read_slots(cache, torch.where(skipped, filler.clamp(min=0), slots[rows])).float()
        scores = (q[rows].float() * (scale * kv_scale)) @ latent.mT
        weights = scores.masked_fill_(skipped[:, None], -torch.inf).softmax(dim=-1)
        if sinks is not None:
            weights *= (scores.logsumexp(dim=-1) - sinks).sigmoid()[..., None]
        mixed = (weights @ latent[..., :value_dim]).mul_(kv_scale)
        out[rows] = mixed.masked_fill_(filler[:, :, None] < 0, 0)
    return out
