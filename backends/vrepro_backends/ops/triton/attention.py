"""The twins of the paged ops in `ops.attention`.

The first `decode_tokens` tokens go through the decode kernel, unless a request's drafts and heads are more
than its tile holds: the prefill kernel then reads the keys once for all of them. It also takes the other
tokens. Either is right for any token, so that number decides only the speed. Each call compiles both.
"""

from functools import partial

import torch

from vrepro_backends.ops.triton import dense, latent
from vrepro_backends.ops.triton.ragged import Sequences
from vrepro_backends.ops.triton.target import require_dense_rows, tuning


def _sequences(block_table: torch.Tensor, query_starts: torch.Tensor, seq_lens: torch.Tensor) -> Sequences:
    require_dense_rows(block_table=block_table, query_starts=query_starts, seq_lens=seq_lens)
    return Sequences(block_table, query_starts, seq_lens)


def _decodes(q: torch.Tensor, sequences: Sequences, decode_tokens: int | None) -> tuple[int, int]:
    """How many tokens are decodes, and about how many of them a request has."""
    if decode_tokens is None:
        decode_tokens = len(q) if len(q) <= sequences.requests else 0
    decodes = min(decode_tokens, len(q))
    return decodes, max(1, round(decodes / max(sequences.requests, 1)))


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
    tokens, heads, dim = q.shape
    if (
        key_cache.shape[3] != dim
        or heads % key_cache.shape[2]
        or key_cache.shape[:3] != value_cache.shape[:3]
    ):
        raise ValueError(
            f"Queries {tuple(q.shape)} do not match the caches {tuple(key_cache.shape)} and "
            f"{tuple(value_cache.shape)}: they need the keys' head size, and a multiple of their heads."
        )
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"The sinks are {tuple(sinks.shape)}, but each of the {heads} heads needs one.")
    if out is None:
        out = q.new_empty(tokens, heads, value_cache.shape[3])
    require_dense_rows(q=q, key_cache=key_cache, value_cache=value_cache, sinks=sinks, out=out)
    sequences = _sequences(block_table, query_starts, seq_lens)
    softmax = dense.Softmax(scale, k_scale, v_scale, causal, window, soft_cap, sinks)
    (decodes, each), tiles = _decodes(q, sequences, decode_tokens), tuning()
    narrow = decodes if each * heads // key_cache.shape[2] <= tiles.dense_decode.rows else 0
    attend = partial(dense.attend, q, key_cache, value_cache, sequences, softmax, out)
    attend(tiles.dense_decode, range(narrow), each)
    if narrow < decodes:
        attend(tiles.dense_prefill, range(decodes), each)
    attend(tiles.dense_prefill, range(decodes, tokens))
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
    tokens, heads, dim = q.shape
    if cache.shape[2] != dim:
        raise ValueError(
            f"Queries {tuple(q.shape)} need the last dimension of the cache {tuple(cache.shape)}."
        )
    latent.require_tile_sizes(dim, value_dim)
    require_dense_rows(q=q, cache=cache)
    sequences, out = _sequences(block_table, query_starts, seq_lens), q.new_empty(tokens, heads, value_dim)
    (decodes, each), softmax = _decodes(q, sequences, decode_tokens), dense.Softmax(scale, kv_scale, kv_scale)
    narrow = decodes if each * heads <= latent.TILE_HEADS else 0
    latent.attend(q[:narrow], cache, sequences, scale, kv_scale, out[:narrow])
    attend = partial(dense.attend, q, cache[:, :, None], None, sequences, softmax, out, tuning().mla_prefill)
    if narrow < decodes:
        attend(range(decodes), each)
    attend(range(decodes, tokens))
    return out
