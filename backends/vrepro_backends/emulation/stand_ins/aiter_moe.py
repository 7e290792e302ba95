"""AITER's expert routing and fused MoE."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from vrepro_backends.events import stand_in_ran
from vrepro_backends.ops import quantization, routing
from vrepro_backends.ops.experts import expert_mlps, swiglu
from vrepro_backends.ops.paging import to_fp8

from .. import refusals, steps
from ..aiter_types import FP4, ActivationType, GateMode, QuantType
from ..memory_check import indices as check
from ..tracing import is_tracing
from . import AITER, FP8, require, stand_in
from .aiter_shuffle import scales_as_read, weight_as_read

Rounding = Callable[[torch.Tensor], torch.Tensor]

_BLOCK = 128
_IN_BLOCKS = (QuantType.per_1x128, QuantType.per_128x128)
_SCORES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": functools.partial(torch.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
}


def _route(logits: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, *groups: int, **how: Any) -> None:
    stand_in_ran("moe_routing", AITER)
    # To fuse shared experts, vLLM hands over the first columns of a wider table that names them.
    if ids.stride(0) > ids.shape[1]:
        stand_in_ran("shared_expert", f"{AITER}/fused")
    chosen_weights, chosen_ids = routing.grouped_topk(logits, ids.shape[1], *groups, **how)
    weights.copy_(chosen_weights)
    ids.copy_(chosen_ids)


@stand_in()
def biased_grouped_topk(
    gating_output: torch.Tensor,
    correction_bias: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    refusals.expert_groups("biased_grouped_topk", gating_output, num_expert_group, topk_group)
    # AITER reads the bias in the type of the logits, whatever type it has.
    bias = correction_bias.view(gating_output.dtype)[: gating_output.shape[1]]
    refusals.refuse_unless(len(bias) == gating_output.shape[1], "biased_grouped_topk with too short a bias")
    how = {"bias": bias, "renormalize": need_renorm, "routed_scale": routed_scaling_factor}
    _route(gating_output, topk_weights, topk_ids, num_expert_group, topk_group, **how)


@stand_in()
def grouped_topk(
    gating_output: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    is_softmax: bool = True,
    routed_scaling_factor: float = 1.0,
) -> None:
    refusals.expert_groups("grouped_topk", gating_output, num_expert_group, topk_group)
    scoring = "softmax" if is_softmax else "sigmoid"
    how = {"scoring": scoring, "renormalize": need_renorm, "routed_scale": routed_scaling_factor}
    _route(gating_output, topk_weights, topk_ids, num_expert_group, topk_group, **how)


@stand_in()
def topk_softmax(
    topk_weights: torch.Tensor,
    topk_indices: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "",
) -> None:
    shared = (num_shared_experts, shared_expert_scoring_func)
    _gate(topk_weights, topk_indices, gating_output, None, need_renorm, 1.0, "softmax", *shared)


@stand_in()
def topk_gating(
    topk_weights: torch.Tensor,
    topk_indices: torch.Tensor,
    gating_output: torch.Tensor,
    correction_bias: torch.Tensor | None = None,
    need_renorm: bool = True,
    routed_scaling_factor: float = 1.0,
    score_func: str = "sqrtsoftplus",
    num_shared_experts: int = 0,
) -> None:
    how = (correction_bias, need_renorm, routed_scaling_factor, score_func, num_shared_experts)
    _gate(topk_weights, topk_indices, gating_output, *how, "sigmoid")


def _gate(
    weights: torch.Tensor,
    ids: torch.Tensor,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    renormalize: bool,
    scale: float,
    scoring: str,
    shared: int,
    shared_scoring: str,
) -> None:
    """The last `shared` logits gate the shared experts, whose weights follow those of the routed ones."""
    stand_in_ran("moe_routing", AITER)
    routed, chosen = logits.shape[1] - shared, ids.shape[1]
    scores = _SCORES[scoring](logits[:, :routed].float())
    best = (scores if bias is None else scores + bias).topk(chosen).indices
    shares = scores.gather(1, best)
    ids.copy_(best)
    weights[:, :chosen] = (shares / shares.sum(dim=1, keepdim=True) if renormalize else shares) * scale
    if shared:
        stand_in_ran("shared_expert", f"{AITER}/fused")
        wide = weights.as_strided((len(weights), chosen + shared), weights.stride())
        wide[:, chosen:] = _SCORES[shared_scoring](logits[:, routed:].float())


def _matrices(weights: torch.Tensor, scales: Any, quant_type: int, *, pairs: bool = False) -> torch.Tensor:
    plain = weight_as_read(weights, pairs=pairs)
    if quant_type == QuantType.No:
        return plain
    if quant_type == QuantType.per_1x32:
        require(weights.dtype in (FP4, torch.uint8), f"fused_moe with groups of {weights.dtype}")
        return quantization.dequantize_mxfp4(plain, scales_as_read(scales, plain, pairs=pairs))
    require(weights.is_floating_point(), f"fused_moe with weights of {weights.dtype}")
    refusals.refuse_unless(weights.dtype == FP8, f"fused_moe with weights of {weights.dtype} on this GPU")
    if quant_type in _IN_BLOCKS:
        grid = scales.reshape(len(plain), -(-plain.shape[1] // _BLOCK), -1)
        return quantization.dequantize(plain, grid, (_BLOCK, _BLOCK))
    return quantization.dequantize(plain, scales.reshape(len(plain), -1, 1))


def _rounding(
    quant_type: int, static_scale: torch.Tensor | None, group_dtype: torch.dtype | None
) -> Rounding:
    """What the kernel does to the activations before a product."""
    if quant_type in _IN_BLOCKS:
        return lambda x: quantization.rounded_to_fp8(x, _BLOCK, FP8)
    if quant_type == QuantType.per_Tensor and static_scale is not None:
        return lambda x: to_fp8(x, static_scale, FP8).float() * static_scale
    if quant_type in (QuantType.per_Tensor, QuantType.per_Token):
        return lambda x: quantization.rounded_to_fp8(x, x.shape[-1], FP8)
    if quant_type == QuantType.per_1x32 and group_dtype == FP4:
        return quantization.rounded_to_mxfp4
    if quant_type == QuantType.per_1x32 and group_dtype == FP8:
        return lambda x: quantization.rounded_to_fp8(x, quantization.MX_GROUP, FP8)
    return lambda x: x


def _activation(kind: int, limit: float | None) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    if kind == ActivationType.Swiglu:  # gpt-oss's
        most = limit or 7.0
        return lambda gate, up: F.silu(1.702 * gate.clamp(max=most)) / 1.702 * (up.clamp(-most, most) + 1)
    if kind == ActivationType.Gelu:
        return lambda gate, up: F.gelu(gate) * up
    require(kind == ActivationType.Silu, f"fused_moe with the activation {ActivationType(kind).name}")
    return functools.partial(swiglu, limit=limit)


@stand_in("moe_sorting_dispatch_policy", "num_local_tokens", "hidden_pad", "intermediate_pad")
def fused_moe(
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weight: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_mask: torch.Tensor | None = None,
    activation: int = ActivationType.Silu,
    quant_type: int = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    a1_scale: torch.Tensor | None = None,
    a2_scale: torch.Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    bias1: torch.Tensor | None = None,
    bias2: torch.Tensor | None = None,
    swiglu_limit: float | None = None,
    gate_mode: str = GateMode.SEPARATED.value,
    quant_dtype_a: torch.dtype | None = None,
) -> torch.Tensor:
    refusals.fused_moe(w1, w2)
    require(hidden_states.element_size() > 1, "fused_moe with activations that are already quantized")
    stand_in_ran("experts", AITER)
    # vLLM routes padding to the expert -1.
    experts = w1 if expert_mask is None else expert_mask
    check.inside("fused_moe", "expert", topk_ids.masked_fill(topk_ids == -1, 0), len(experts), experts)
    if steps.is_profiling and not is_tracing():
        return torch.zeros_like(hidden_states, dtype=dtype)
    # The mask marks this rank's experts, whose weights lie in the same order.
    places = None if expert_mask is None else (expert_mask.cumsum(0) - 1).masked_fill(expert_mask == 0, -1)
    pairs, group_dtype = gate_mode == GateMode.INTERLEAVE.value, FP4
    if pairs or activation == ActivationType.Swiglu:  # These kernels leave a small batch in bf16.
        is_small = len(hidden_states) < int(os.environ.get("AITER_BF16_FP8_MOE_BOUND", "256"))
        group_dtype = torch.bfloat16 if is_small else FP8 if pairs else FP4
    first, second = (
        _rounding(quant_type, scale, quant_dtype_a or group_dtype) for scale in (a1_scale, a2_scale)
    )
    activate = _activation(activation, swiglu_limit)
    return expert_mlps(
        first(hidden_states),
        _matrices(w1, w1_scale, quant_type, pairs=pairs),
        _matrices(w2, w2_scale, quant_type),
        topk_weight,
        topk_ids,
        expert_map=places,
        biases=(bias1, bias2),
        activation=lambda gate, up: second(activate(gate, up)),
        weight_on_input=doweight_stage1,
    ).to(dtype or hidden_states.dtype)


@stand_in()
def asm_moe_tkw1(
    hidden_states: torch.Tensor,
    *weights_and_routes: torch.Tensor,
    fc1_scale: torch.Tensor,
    fc2_scale: torch.Tensor,
    expert_mask: torch.Tensor | None = None,
    activation: int = ActivationType.Silu,
) -> torch.Tensor:
    """Llama 4's form, which weighs an expert's input and not its output."""
    how = (activation, QuantType.per_Token, True, fc1_scale, fc2_scale)
    return fused_moe(hidden_states, *weights_and_routes, expert_mask, *how)
