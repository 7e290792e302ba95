"""AITER's indexer logits and top-k."""

from typing import Any

import torch
from torch import Tensor

from vrepro_backends.events import stand_in_ran
from vrepro_backends.ops.indexer import indexer_logits, paged_indexer_logits, topk_per_row
from vrepro_backends.ops.tiling import largest

from ..memory_check import indices as check
from ..rows import AITER_STAND_IN, like, require
from . import checks
from .table import AITER, FP8

# In memory that AITER leaves as it was. A top-k that reads past a row's end is sure to choose it.
UNWRITTEN = 1e30
_PAGED = "aiter.ops.triton.attention.pa_mqa_logits aiter.ops.triton.pa_mqa_logits"


def visible_keys(context_lens: Tensor, next_n: int) -> Tensor:
    """How many keys each of a request's `next_n` decoded tokens sees, one row a token."""
    if context_lens.dim() == 2 and context_lens.shape[1] == next_n:
        return context_lens.flatten()
    earlier = torch.arange(1 - next_n, 1, device=context_lens.device)
    return (context_lens.reshape(-1, 1) + earlier).flatten().clamp(min=0)


@AITER.computes(
    "aiter.ops.triton.attention.fp8_mqa_logits aiter.ops.triton.fp8_mqa_logits "
    "aiter.mqa_logits aiter.ops.flydsl",
    "fp8_mqa_logits mqa_logits flydsl_fp8_mqa_logits",
    check=checks.mqa_logits,
    shape=lambda q, keys: like(q, len(q), len(keys), dtype=torch.float32),
)
def fp8_mqa_logits(
    q: Tensor,
    keys: Tensor,
    key_scales: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    clean_logits: bool = True,
) -> Tensor:
    stand_in_ran("indexer", AITER_STAND_IN)
    logits = indexer_logits(q, keys, key_scales, weights, starts, ends)
    return logits if clean_logits else logits.nan_to_num_(torch.nan, torch.inf, neginf=UNWRITTEN)


def _check_paged_logits(
    q_fp8: Tensor,
    kv_cache: Tensor,
    out_logits: Tensor,
    context_lens: Tensor,
    kv_indices: Tensor,
    Preshuffle: bool,
    KVBlockSize: int,
    ChunkK: int = 1,
) -> None:
    checks.paged_mqa_logits(kv_cache, Preshuffle, KVBlockSize, ChunkK)
    longest = context_lens.reshape(len(q_fp8), -1).amax(dim=1)
    check.blocks_to_read("deepgemm_fp8_paged_mqa_logits", kv_indices, longest, kv_cache, KVBlockSize)
    check.room("deepgemm_fp8_paged_mqa_logits", q_fp8.shape[0] * q_fp8.shape[1], out_logits)


@AITER.computes(_PAGED, check=_check_paged_logits)
def deepgemm_fp8_paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    out_logits: Tensor,
    context_lens: Tensor,
    kv_indices: Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
    ChunkK: int = 256,  # vLLM looks for these two in the signature
    WavePerEU: int = 2,
) -> None:
    stand_in_ran("indexer", AITER_STAND_IN)
    if q_fp8.dtype != FP8:
        # Glm5Next emits e4m3fn, but gfx942 uses e4m3fnuz. Halve the queries to fit, and double the weights.
        q_fp8, weights = (q_fp8.float() / 2).to(FP8), weights * 2
    next_n = q_fp8.shape[1]
    visible = visible_keys(context_lens, next_n)
    longest = visible.view(-1, next_n)[:, -1]
    # AITER masks the rest of a request's last keys, and leaves what lies beyond as it was. Its kernel for a
    # shuffled cache takes half a chunk at a time, and stops with the last block if whole blocks fit in that.
    stage = max(ChunkK // 2, 1) if Preshuffle else ChunkK
    step = KVBlockSize if Preshuffle and stage % KVBlockSize == 0 else stage
    written = ((longest + step - 1) // step * step).repeat_interleave(next_n)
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


@AITER.computes("aiter.paged_mqa_logits", check=_check_paged_logits)
def paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    out_logits: Tensor,
    context_lens: Tensor,
    kv_indices: Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
) -> None:
    """AITER's choice among its kernels, of which some mask nothing past a request's last key."""
    pages = (context_lens, kv_indices, max_model_len, Preshuffle, KVBlockSize)
    deepgemm_fp8_paged_mqa_logits(q_fp8, kv_cache, weights, out_logits, *pages, ChunkK=1)


@AITER.computes(_PAGED, hints="ChunkQ")
def deepgemm_fp8_paged_mqa_logits_stage1(
    q_fp8: Tensor, kv_cache: Tensor, weights: Tensor, out_qk: Tensor, *pages: Any
) -> None:
    """The older form: it leaves the sum over heads to its caller."""
    layout: Any = (False, kv_cache.shape[1])
    for head, out in enumerate(out_qk):
        queries, weight = q_fp8[:, :, head : head + 1], weights[:, head : head + 1]
        deepgemm_fp8_paged_mqa_logits(queries, kv_cache, weight, out, *pages, *layout)


def check_top_k(kernel: str, logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor, rows: int) -> None:
    check.room(kernel, rows, out)
    check.ranges(kernel, "column", starts[:rows], ends[:rows], logits, axis=1)


@AITER.computes("aiter.ops.topk", hints="stable")
def top_k_per_row_prefill(
    logits: Tensor,
    starts: Tensor,
    ends: Tensor,
    indices: Tensor,
    values: Tensor | None,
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


@AITER.computes("aiter.ops.topk")
def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seq_lens: Tensor,
    indices: Tensor,
    rows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    values: Tensor | None = None,
    stable: bool = False,
) -> None:
    ends = visible_keys(seq_lens, next_n)[:rows]
    check_top_k("top_k_per_row_decode", logits, torch.zeros_like(ends), ends, indices, rows)
    best = topk_per_row(logits, torch.zeros_like(ends), ends, indices[:rows, :k])
    if stable:  # Of equal scores, the first wins.
        visible = logits[:rows, : largest(ends, logits.shape[1])]
        is_beyond = torch.arange(visible.shape[1], device=ends.device) >= ends[:, None]
        order = visible.masked_fill(is_beyond, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :k]
        best[:, : order.shape[1]] = order.masked_fill(order >= ends[:, None], -1)
    if values is not None:
        values[:rows, :k] = (
            logits[:rows].gather(1, best.long().clamp(min=0)).masked_fill(best < 0, -torch.inf)
        )


AITER.in_place("flydsl_top_k_per_row_decode")
