"""AITER's indexer logits and top-k."""

from typing import Any

import torch

from vrepro_backends.events import stand_in_ran
from vrepro_backends.ops.indexer import indexer_logits, paged_indexer_logits, topk_per_row
from vrepro_backends.ops.tiling import largest

from .. import refusals
from ..memory_check import indices as check
from . import AITER, FP8, require, stand_in

# In memory that AITER leaves as it was. A top-k that reads past a row's end is sure to choose it.
_UNWRITTEN = 1e30


def visible_keys(context_lens: torch.Tensor, next_n: int) -> torch.Tensor:
    """How many keys each of a request's `next_n` decoded tokens sees, one row a token."""
    if context_lens.dim() == 2 and context_lens.shape[1] == next_n:
        return context_lens.flatten()
    earlier = torch.arange(1 - next_n, 1, device=context_lens.device)
    return (context_lens.reshape(-1, 1) + earlier).flatten().clamp(min=0)


@stand_in()
def fp8_mqa_logits(
    q: torch.Tensor,
    keys: torch.Tensor,
    key_scales: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    clean_logits: bool = True,
) -> torch.Tensor:
    refusals.mqa_logits(q)
    stand_in_ran("indexer", AITER)
    logits = indexer_logits(q, keys, key_scales, weights, starts, ends)
    return logits if clean_logits else logits.nan_to_num_(torch.nan, torch.inf, neginf=_UNWRITTEN)


@stand_in()
def deepgemm_fp8_paged_mqa_logits(
    q_fp8: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    out_logits: torch.Tensor,
    context_lens: torch.Tensor,
    kv_indices: torch.Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
    ChunkK: int = 256,  # vLLM looks for these two in the signature
    WavePerEU: int = 2,
) -> None:
    # AITER's own conditions.
    assert kv_cache.shape[1] == KVBlockSize, "KVBlockSize is not the cache's block size"
    assert ChunkK % KVBlockSize == 0 or KVBlockSize % ChunkK == 0, "ChunkK and KVBlockSize do not nest"
    assert not Preshuffle or KVBlockSize % 16 == 0, "a shuffled block must be a multiple of 16 keys"
    stand_in_ran("indexer", AITER)
    if q_fp8.dtype != FP8:
        # The cache is read in the queries' format, and Glm5Next's are not in gfx942's. Half of each is.
        q_fp8, weights = (q_fp8.float() / 2).to(FP8), weights * 2
    next_n = q_fp8.shape[1]
    visible = visible_keys(context_lens, next_n)
    longest = visible.view(-1, next_n)[:, -1]
    check.blocks_to_read("deepgemm_fp8_paged_mqa_logits", kv_indices, longest, kv_cache, KVBlockSize)
    check.room("deepgemm_fp8_paged_mqa_logits", len(visible), out_logits)
    # AITER masks the rest of a request's last chunk of keys, and leaves what lies beyond as it was.
    chunks = (longest + ChunkK - 1) // ChunkK
    written = (chunks * ChunkK).repeat_interleave(next_n)
    out = out_logits[: len(visible), : largest(written, out_logits.shape[1])]
    logits = paged_indexer_logits(
        q_fp8.flatten(0, 1),
        kv_cache.squeeze(2),
        weights,
        visible,
        kv_indices.repeat_interleave(next_n, dim=0) if next_n > 1 else kv_indices,
        out.new_empty(out.shape),
        Preshuffle,
    )
    keys = torch.arange(out.shape[1], device=out.device)
    logits.masked_fill_(keys >= visible[:, None], -torch.inf)
    out.copy_(logits.where(keys < written[:, None], out))


@stand_in()
def paged_mqa_logits(*arguments: Any, Preshuffle: bool = False, KVBlockSize: int = 1) -> None:
    """AITER's choice among its kernels, of which some mask nothing past a request's last key."""
    deepgemm_fp8_paged_mqa_logits(*arguments, Preshuffle=Preshuffle, KVBlockSize=KVBlockSize, ChunkK=1)


@stand_in("ChunkQ")
def deepgemm_fp8_paged_mqa_logits_stage1(
    q_fp8: torch.Tensor, kv_cache: torch.Tensor, weights: torch.Tensor, out_qk: torch.Tensor, *pages: Any
) -> None:
    """The older form: it leaves the sum over heads to its caller."""
    for head, out in enumerate(out_qk):
        queries, weight = q_fp8[:, :, head : head + 1], weights[:, head : head + 1]
        deepgemm_fp8_paged_mqa_logits(queries, kv_cache, weight, out, *pages, KVBlockSize=kv_cache.shape[1])


def check_top_k(
    kernel: str, logits: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor, out: torch.Tensor, rows: int
) -> None:
    check.room(kernel, rows, out)
    check.ranges(kernel, "column", starts[:rows], ends[:rows], logits, axis=1)


@stand_in("stable")
def top_k_per_row_prefill(
    logits: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    indices: torch.Tensor,
    values: torch.Tensor | None,
    rows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
) -> None:
    """Gives columns of `logits`, where vLLM's op of this name counts from each row's start."""
    require(values is None, "top_k_per_row_prefill with values")
    check_top_k("top_k_per_row_prefill", logits, starts, ends, indices, rows)
    best = topk_per_row(logits, starts, ends, indices[:rows, :k])
    best += starts[:rows, None] * (best >= 0)


@stand_in("stable")
def top_k_per_row_decode(
    logits: torch.Tensor,
    next_n: int,
    seq_lens: torch.Tensor,
    indices: torch.Tensor,
    rows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
) -> None:
    ends = visible_keys(seq_lens, next_n)[:rows]
    check_top_k("top_k_per_row_decode", logits, torch.zeros_like(ends), ends, indices, rows)
    topk_per_row(logits, torch.zeros_like(ends), ends, indices[:rows, :k])
