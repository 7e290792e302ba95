"""AITER's routing and expert kernels, and the shuffles that prepare their weights."""

from typing import Any

import torch
from torch import Tensor

from vrepro_backends.emulation import refusals
from vrepro_backends.emulation.refusals import refuse_unless

from .rows import in_place, like, row

_SCALE_TILE = (256, 8)

in_place("topk_softmax", takes="num_shared_experts shared_expert_scoring_func")
in_place("topk_gating flydsl_a16w4_gemm1 flydsl_a16w4_gemm2")


@row()
def biased_grouped_topk(
    logits: Tensor, bias: Tensor, weights: Tensor, ids: Tensor, groups: int, chosen: int, *rest: Any
) -> None:
    refusals.expert_groups("biased_grouped_topk", logits, groups, chosen)


@row()
def grouped_topk(logits: Tensor, weights: Tensor, ids: Tensor, groups: int, chosen: int, *rest: Any) -> None:
    refusals.expert_groups("grouped_topk", logits, groups, chosen)


@row()
def moe_sorting(
    ids: Tensor, weights: Tensor, experts: int, width: int, dtype: torch.dtype, block: int = 32, *rest: Any
) -> tuple[Tensor, ...]:
    """Each expert's tokens are padded to whole blocks."""
    padded = ids.numel() + experts * block - ids.shape[1]
    blocks, output = like(ids, -(-padded // block)), like(weights, len(ids), width, dtype=dtype)
    return like(ids, padded), like(weights, padded), blocks, like(ids, 2), output


@row(takes="gate_mode quant_dtype_a swiglu_limit")
def fused_moe(hidden_states: Tensor, w1: Tensor, w2: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    refusals.fused_moe(w1, w2)
    dtype = kwargs.get("dtype") or (
        hidden_states.dtype if hidden_states.element_size() > 1 else torch.bfloat16
    )
    return like(hidden_states, len(hidden_states), w2.shape[1], dtype=dtype)


@row()
def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    *args: Any,
    is_guinterleave: bool = False,
    pad_k_to: int = 0,
    **kwargs: Any,
) -> Tensor:
    refuse_unless(not getattr(x, "is_shuffled", False), "to compute with a weight that was shuffled twice")
    rows, columns = x.shape[-2], -(-x.shape[-1] // (pad_k_to or 1)) * (pad_k_to or 1)
    if not is_guinterleave:
        refusals.weight_tiles(rows, columns, layout)
    shuffled = like(x, *x.shape[:-1], columns)
    shuffled.is_shuffled = True
    return shuffled


@row()
def shuffle_weight_a16w4(source: Tensor, lanes: int, gate_up: bool) -> Tensor:
    return shuffle_weight(source, is_guinterleave=True)


@row("shuffle_scale", "e8m0_shuffle")
def shuffle_scale(
    source: Tensor, experts: int | None = None, is_guinterleave: bool = False, *args: Any, **kwargs: Any
) -> Tensor:
    if source is None or source.dtype == torch.float32:
        return source
    refusals.scale_matrix(source)
    rows, columns = (-(-size // tile) * tile for size, tile in zip(source.shape, _SCALE_TILE, strict=True))
    return like(source, len(source) if is_guinterleave else rows, columns)


@row()
def shuffle_scale_a16w4(source: Tensor, experts: int, gate_up: bool) -> Tensor:
    return shuffle_scale(source, experts, is_guinterleave=True)


@row("shuffle_scale_for_int4")
def same_shape(source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return like(source)


@row()
def pack_int8_to_packed_int4(source: Tensor) -> Tensor:
    return like(source, source.numel() // 2)


@row()
def moe_situ_epilogue(
    merged: Tensor, *, shared_intermediate_size: int, num_experts: int, routed_latent_size: int, **kwargs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    shared, routed = (
        like(merged, len(merged), width, dtype=torch.bfloat16)
        for width in (shared_intermediate_size, routed_latent_size)
    )
    return shared, like(merged, len(merged), num_experts), routed
