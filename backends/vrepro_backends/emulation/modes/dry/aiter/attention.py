"""AITER's attention and indexer kernels."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vrepro_backends import events
from vrepro_backends.emulation import refusals
from vrepro_backends.emulation.memory_check import indices as check

from .layers import dynamic_mxfp4_quant
from .rows import ROWS, guessed, in_place, like, row

in_place(
    "get_mla_metadata_v1 get_ps_metadata_v1 gather_kv_b_proj "
    "reshape_and_cache pa_fwd_asm paged_attention_common"
)
in_place(
    "mla_prefill_ps_asm_fwd mla_reduce_v1 "
    "pa_decode_gluon pa_sparse_prefill_opus fused_qk_rope_concat_and_cache_mla"
)
in_place("fused_qk_rope_reshape_and_cache fused_qk_norm_rope_cache_pts_quant_shuffle fused_qknorm_idxrqknorm")
in_place(
    "fused_qk_norm_mrope_3d_cache_pts_quant_shuffle k_norm_rope_mxfp4_cache "
    "top_k_per_row_prefill top_k_per_row_decode"
)
in_place("deepgemm_fp8_paged_mqa_logits_stage1")
guessed(
    "get_mla_decode_shape_support",
    SimpleNamespace(native=True, supported=True),
    "every shape was taken to have a kernel",
)
guessed("get_recommended_splits", 1, "a sequence was taken to be split once")
guessed("_use_persistent_mla_decode", True, "the persistent kernel was taken")


@row("get_mla_metadata_info_v1", "get_ps_metadata_info_v1")
def schedule_buffers(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Sizes and types of the buffers in which AITER shares out work between compute units."""
    events.deviation("The buffers of AITER's MLA schedules were taken to be tiny.")
    return (
        (2, torch.uint64),
        (2, torch.int32),
        ((2, 8), torch.int32),
        (2, torch.int32),
        ((2, 2), torch.int32),
        (2, torch.int32),
    )


@row()
def fused_mla_prefill_qkv_fp8(
    q: Tensor, k_nope: Tensor, v: Tensor, k_pe: Tensor, heads: int, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    sizes = (q.shape[-1], k_nope.shape[-1] + k_pe.shape[-1], v.shape[-1])
    return tuple(
        like(one, len(one), heads, size, dtype=dtype) for one, size in zip((q, k_nope, v), sizes, strict=True)
    )


@row(takes="causal")
def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    *args: Any,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    refusals.mla_decode(q, q_scale, kv_scale)
    slots = check.listed("mla_decode_fwd", kv_indptr[: len(qo_indptr)], kv_indices)
    check.inside("mla_decode_fwd", "slot", slots, len(kv_buffer), kv_buffer)
    return o, like(q, *q.shape[:2], dtype=torch.float32)


@row("mla_gluon", "mla_decode_gluon", takes="return_lse")
def mla_gluon(
    q_nope: Tensor, q_pe: Tensor, kv_c: Tensor, o: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    refusals.mla_gluon(q_nope)
    return o, like(o, *o.shape[:-1], dtype=torch.float32)


@row()
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *args: Any,
    return_lse: bool = False,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    refusals.grouped_heads(q.shape[1], k.shape[1])
    if kwargs.get("block_table") is None:
        for starts, tokens in ((cu_seqlens_q, q), (cu_seqlens_k, k)):
            check.ranges("flash_attn_varlen_func", "token", starts[:-1], starts[1:], tokens)
    out = like(q, *q.shape[:-1], v.shape[-1]) if out is None else out
    return (out, like(q, q.shape[1], len(q), dtype=torch.float32)) if return_lse else out


@row(takes="sinks output_scale")
def unified_attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if "block_table" in kwargs and k.dim() == 4:
        check.blocks_to_read("unified_attention", kwargs["block_table"], kwargs["seqused_k"], k, k.shape[1])
    return out


@row()
def flash_attn_with_kvcache(q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return like(q)


@row("sparse_mla_fwd", "pa_prefill_sparse")
def sparse_attention(q: Tensor, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    return like(q) if out is None else out


@row("fp8_mqa_logits", "flydsl_fp8_mqa_logits", "mqa_logits", takes="clean_logits")
def fp8_mqa_logits(q: Tensor, keys: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    refusals.mqa_logits(q)
    return like(q, len(q), len(keys), dtype=torch.float32)


@row("deepgemm_fp8_paged_mqa_logits", "paged_mqa_logits", takes="ChunkK WavePerEU")
def deepgemm_fp8_paged_mqa_logits(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    out: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    longest = lengths.reshape(len(q), -1).amax(dim=1)
    check.blocks_to_read("deepgemm_fp8_paged_mqa_logits", block_table, longest, cache, cache.shape[1])
    check.room("deepgemm_fp8_paged_mqa_logits", q.shape[0] * q.shape[1], out)


@row()
def paged_attention_v1(out: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return out


# The indexer over MXFP4 keys.
in_place("paged_mxfp4_mqa_logits build_schedule")
guessed(
    "cache_format", {"n_per_tile": 16, "d_per_tile": 16}, "its pages were taken to be in tiles of 16 by 16"
)
guessed("select_config", {"target_wgs": 1024}, "1,024 workgroups were taken")
ROWS["SCHED_SLOT_CAP"] = 1024


@row()
def q_rope_mxfp4_quant(
    q: Tensor, positions: Tensor, cos_sin: Tensor, weights: Tensor, scale: float
) -> tuple[Tensor, ...]:
    check.inside("q_rope_mxfp4_quant", "position", positions, len(cos_sin), cos_sin)
    return *dynamic_mxfp4_quant(q), like(weights, dtype=torch.float32)


@row()
def build_candidate_gather(candidates: Tensor, ends: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return like(candidates), like(ends)
