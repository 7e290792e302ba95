"""Sparse MLA in Triton, for prefill and decode."""

import torch

from vrepro_backends.ops.triton import latent
from vrepro_backends.ops.triton.target import require_dense_rows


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
    if cache.shape[-1] != dim or len(slots) != tokens:
        raise ValueError(
            f"Queries {tuple(q.shape)} do not match the cache {tuple(cache.shape)} and the slots "
            f"{tuple(slots.shape)}: they need the cache's last dimension, and one row of slots each."
        )
    latent.require_tile_sizes(dim, value_dim)
    if out is None:
        dtype = q.dtype if q.element_size() > 1 else torch.bfloat16
        out = torch.empty(tokens, heads, value_dim, dtype=dtype, device=q.device)
    require_dense_rows(q=q, cache=cache, slots=slots, out=out)
    if tokens == 0 or slots.shape[1] == 0:
        return out.zero_()
    if cache.dim() == 2 or cache.stride(0) == cache.shape[1] * cache.stride(1):
        cache = cache.view(-1, 1, dim)
    latent.attend(q, cache, slots, scale, kv_scale, out)
    return out
