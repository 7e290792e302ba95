"""AITER's kernels for linear attention: gated delta nets and KDA."""

import dataclasses
from typing import Any

from torch import Tensor

from ..rows import like
from .table import AITER

AITER.in_place("fused_rearrange_sigmoid_gated_delta_rule fused_recurrent_kda")
AITER.in_place("fused_gdn_decode_qkvz", hints="qkvz_layout query_start_loc out")
AITER.guess("gdn_prepare_flydsl_supported", True, "whether AITER's kernel fits (yes)")


def _record(**fields: Any) -> Any:
    return dataclasses.make_dataclass("Record", list(fields))(**fields)


@AITER.shapes()
def build_gated_delta_rule_prefill_metadata(lengths: list[int], cu_seqlens: Tensor, chunk_size: int) -> Any:
    chunks = like(cu_seqlens, sum(-(-length // chunk_size) for length in lengths))
    grid = _record(sequence_ids=chunks, chunk_ids=chunks)
    return _record(
        layout=_record(cu_seqlens=cu_seqlens, cu_seqlens_version=None, kernel_cu_seqlens=cu_seqlens),
        schedule=_record(grid=grid, chunk_offsets=cu_seqlens, kernel_cu_seqlens=cu_seqlens, **vars(grid)),
    )


@AITER.shapes("chunk_gated_delta_rule_opt_vk chunk_kda")
def chunked(
    *, v: Tensor, initial_state: Tensor | None = None, out: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Any]:
    return like(v) if out is None else out, None if initial_state is None else like(initial_state)


@AITER.shapes()
def fused_recurrent_kda_packed_decode(*, out: Tensor, **kwargs: Any) -> Tensor:
    return out


@AITER.shapes()
def fused_reshape_causal_conv1d_update_single_token(
    qkvz: Tensor,
    tokens: int,
    k_heads: int,
    v_heads: int,
    k_dim: int,
    v_dim: int,
    ba: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        like(qkvz, tokens, 2 * k_heads * k_dim + v_heads * v_dim),
        like(ba, tokens, v_heads),
        like(ba, tokens, v_heads),
    )


@AITER.shapes()
def causal_conv1d_split_qkv_triton_tile_fn(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    state: Tensor,
    starts: Tensor,
    k_width: int,
    v_width: int,
    **kwargs: Any,
) -> tuple[Tensor, ...]:
    return tuple(like(x, x.shape[1], width) for width in (k_width, k_width, v_width))
