"""Quick forms of vLLM's Triton attention kernels, and its HIP kernel for decoding."""

import itertools
from typing import Any

import torch

from vrepro_backends.events import op_ran
from vrepro_backends.ops.attention import attend
from vrepro_backends.ops.paging import as_bits, padded_rows, read_slots
from vrepro_backends.ops.sparse_mla import sparse_mla

from ..aiter.attention import with_sinks
from ..aiter.table import FP8
from ..memory_check import indices as check
from ..rows import TORCH_STAND_IN, require
from .cache import is_fp8
from .table import OPS, TRITON


@TRITON.computes("", hints="key value max_seq_len max_query_len")
def chunked_prefill_paged_decode(
    query: torch.Tensor,
    output: torch.Tensor,
    kv_cache_dtype: str,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    sm_scale: float,
    sliding_window: int | None = None,
    sinks: torch.Tensor | None = None,
    use_interleaved_v_cache: bool = False,
    causal: bool = True,
) -> None:
    op_ran("dense_attention", TORCH_STAND_IN)
    require(not use_interleaved_v_cache, "an interleaved value cache")

    def read(
        cache: torch.Tensor, blocks: torch.Tensor, order: tuple[int, ...], scale: torch.Tensor
    ) -> torch.Tensor:
        """Whole blocks, which copy quickly, then reordered and widened in one pass."""
        rows = as_bits(cache).index_select(0, blocks).permute(order)
        if is_fp8(kv_cache_dtype):
            return rows.view(FP8).float() * scale
        return rows.to(torch.float32, memory_format=torch.contiguous_format)

    kernel = "chunked_prefill_paged_decode"
    check.ranges(kernel, "token", query_start_loc[:-1], query_start_loc[1:], query)
    check.blocks_to_read(kernel, block_table, seq_lens, value_cache, value_cache.shape[-1])
    bounds = itertools.pairwise(query_start_loc.tolist())
    for (start, stop), length, table in zip(bounds, seq_lens.tolist(), block_table, strict=False):
        blocks = table[: -(-length // value_cache.shape[-1])]
        k = (
            read(key_cache, blocks, (1, 0, 3, 2, 4), k_scale)
            .flatten(3)
            .flatten(1, 2)
            .transpose(0, 1)[:length]
        )
        v = read(value_cache, blocks, (1, 2, 0, 3), v_scale).flatten(2).permute(2, 0, 1)[:length]
        window = max(sliding_window or 0, 0)
        output[start:stop], _ = with_sinks(*attend(query[start:stop], k, v, sm_scale, causal, window), sinks)


@OPS.computes("_rocm_C", writes="out")
def paged_attention(
    out: torch.Tensor,
    exp_sums: torch.Tensor,
    max_logits: torch.Tensor,
    tmp_out: torch.Tensor,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    kv_heads: int,
    scale: float,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    starts: torch.Tensor | None,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: torch.Tensor | None,
    kv_cache_dtype: str,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    fp8_out_scale: torch.Tensor | None = None,
    mfma_type: str = "",
    use_interleaved_v_cache: bool = False,
) -> None:
    """It skips a sequence that has more than one query."""
    require(alibi_slopes is None and fp8_out_scale is None, "paged_attention with ALiBi or fp8 output")
    require(not use_interleaved_v_cache, "an interleaved value cache")
    starts = torch.arange(len(seq_lens) + 1, device=query.device) if starts is None else starts
    for one in (starts.diff() == 1).nonzero()[:, 0].tolist():
        sequence: Any = (block_table[one : one + 1], starts[one : one + 2], seq_lens[one : one + 1])
        caches: Any = (kv_cache_dtype, key_cache, value_cache, *sequence, k_scale, v_scale, scale)
        chunked_prefill_paged_decode(query, out, *caches)


@TRITON.computes("", hints="head_dim nope_head_dim rope_head_dim num_splits")
def rocm_sparse_attn(
    q: torch.Tensor,
    kv: torch.Tensor,
    scale: float,
    output: torch.Tensor,
    ragged_indices: torch.Tensor | None = None,
    ragged_indptr: torch.Tensor | None = None,
    kv_cache_dtype: str = "auto",
    indices: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
) -> None:
    require(not is_fp8(kv_cache_dtype), "Triton sparse attention over a quantized cache")
    op_ran("sparse_mla", TORCH_STAND_IN)
    if ragged_indices is not None and ragged_indptr is not None:
        check.listed("rocm_sparse_attn", ragged_indptr[: len(q) + 1], ragged_indices)
        slots = padded_rows(ragged_indptr[: len(q) + 1], ragged_indices)
    else:
        assert indices is not None
        slots = indices.flatten(1)
        lengths = (slots >= 0).sum(dim=1) if topk_length is None else topk_length
        slots = slots.where(torch.arange(slots.shape[1], device=q.device) < lengths[:, None], -1)
    slots.masked_fill_(slots >= len(kv), -1)  # vLLM's kernel skips a slot outside the cache, on either side
    sinks = None if attn_sink is None else attn_sink[: q.shape[1]]
    sparse_mla(q, kv.squeeze(1), slots, scale, value_dim=output.shape[-1], out=output, sinks=sinks)


@TRITON.computes("", hints="is_mla")
def decode_attention_fwd(
    q: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    out: torch.Tensor,
    log_sum_exp: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    workspace: torch.Tensor,
    splits: int,
    scale: float,
    block_size: int,
    *,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
) -> None:
    op_ran("mla", TORCH_STAND_IN)
    check.blocks_to_read("decode_attention_fwd", block_table, seq_lens, key_cache, block_size)
    for row, length in enumerate(seq_lens.tolist()):
        positions = torch.arange(length, device=q.device)
        slots = block_table[row, positions // block_size].long() * block_size + positions % block_size
        k, v = read_slots(key_cache, slots), read_slots(value_cache, slots)
        if k.element_size() == 1 and k_scale is not None and v_scale is not None:
            k, v = k.float() * k_scale, v.float() * v_scale
        out[row], log_sum_exp[row] = (part[0] for part in attend(q[row, None], k, v, scale))
