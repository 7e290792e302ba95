"""AITER's expert routing and fused MoE."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vrepro_backends.events import stand_in_ran
from vrepro_backends.ops import quantization, routing
from vrepro_backends.ops.experts import expert_mlps, swiglu
from vrepro_backends.ops.paging import to_fp8

from .. import steps
from ..memory_check import indices as check
from ..rows import AITER_STAND_IN, like, require
from ..tracing import is_tracing
from . import checks
from .quant import situ
from .shuffle import scales_as_read, weight_as_read
from .table import AITER, FP4, FP8, IS_GFX950, ActivationType, GateMode, QuantType

Rounding = Callable[[Tensor], Tensor]

_BLOCK = 128
_IN_BLOCKS = (QuantType.per_1x128, QuantType.per_128x128)
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": functools.partial(torch.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
}


def _route(logits: Tensor, weights: Tensor, ids: Tensor, *groups: int, **how: Any) -> None:
    stand_in_ran("moe_routing", AITER_STAND_IN)
    # To fuse shared experts, vLLM hands over the first columns of a wider table that names them.
    if ids.stride(0) > ids.shape[1]:
        stand_in_ran("shared_expert", f"{AITER_STAND_IN}/fused")
    chosen_weights, chosen_ids = routing.grouped_topk(logits, ids.shape[1], *groups, **how)
    weights.copy_(chosen_weights)
    ids.copy_(chosen_ids)


@AITER.computes("aiter", check=checks.expert_groups)
def biased_grouped_topk(
    gating_output: Tensor,
    correction_bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    # AITER reads the bias in the type of the logits, whatever type it has.
    bias = correction_bias.view(gating_output.dtype)[: gating_output.shape[1]]
    check.room("biased_grouped_topk", gating_output.shape[1], bias)
    how = {"bias": bias, "renormalize": need_renorm, "routed_scale": routed_scaling_factor}
    _route(gating_output, topk_weights, topk_ids, num_expert_group, topk_group, **how)


@AITER.computes("aiter", check=checks.expert_groups)
def grouped_topk(
    gating_output: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    is_softmax: bool = True,
    routed_scaling_factor: float = 1.0,
) -> None:
    scoring = "softmax" if is_softmax else "sigmoid"
    how = {"scoring": scoring, "renormalize": need_renorm, "routed_scale": routed_scaling_factor}
    _route(gating_output, topk_weights, topk_ids, num_expert_group, topk_group, **how)


@AITER.computes("aiter")
def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "",
) -> None:
    shared = (num_shared_experts, shared_expert_scoring_func)
    _gate(topk_weights, topk_indices, gating_output, None, need_renorm, 1.0, "softmax", *shared)


@AITER.computes("aiter.ops.topk")
def topk_gating(
    topk_weights: Tensor,
    topk_indices: Tensor,
    gating_output: Tensor,
    correction_bias: Tensor | None = None,
    need_renorm: bool = True,
    routed_scaling_factor: float = 1.0,
    score_func: str = "sqrtsoftplus",
    num_shared_experts: int = 0,
) -> None:
    how = (correction_bias, need_renorm, routed_scaling_factor, score_func, num_shared_experts)
    _gate(topk_weights, topk_indices, gating_output, *how, "sigmoid")


def _gate(
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    renormalize: bool,
    scale: float,
    scoring: str,
    shared: int,
    shared_scoring: str,
) -> None:
    """The last `shared` logits gate the shared experts, whose weights follow those of the routed ones."""
    stand_in_ran("moe_routing", AITER_STAND_IN)
    routed, chosen = logits.shape[1] - shared, ids.shape[1]
    scores = _SCORES[scoring](logits[:, :routed].float())
    best = (scores if bias is None else scores + bias).topk(chosen).indices
    shares = scores.gather(1, best)
    ids.copy_(best)
    weights[:, :chosen] = (shares / shares.sum(dim=1, keepdim=True) if renormalize else shares) * scale
    if shared:
        stand_in_ran("shared_expert", f"{AITER_STAND_IN}/fused")
        wide = weights.as_strided((len(weights), chosen + shared), weights.stride())
        wide[:, chosen:] = _SCORES[shared_scoring](logits[:, routed:].float())


def _matrices(weights: Tensor, scales: Any, quant_type: int, *, pairs: bool = False) -> Tensor:
    plain = weight_as_read(weights, pairs=pairs)
    if quant_type == QuantType.No:
        return plain
    if quant_type == QuantType.per_1x32 and weights.dtype == FP8:
        exponents = scales_as_read(scales, plain, pairs=pairs).float() - quantization.E8M0_BIAS
        return quantization.dequantize(plain, exponents.exp2(), (1, quantization.MX_GROUP))
    if quant_type == QuantType.per_1x32:
        require(weights.dtype in (FP4, torch.uint8), f"fused_moe with groups of {weights.dtype}")
        return quantization.dequantize_mxfp4(plain, scales_as_read(scales, plain, pairs=pairs))
    require(weights.is_floating_point(), f"fused_moe with weights of {weights.dtype}")
    checks.native(weights.dtype == FP8, f"fused_moe has no kernel for weights of {weights.dtype} on this GPU")
    if quant_type in _IN_BLOCKS:
        grid = scales.reshape(len(plain), -(-plain.shape[1] // _BLOCK), -1)
        return quantization.dequantize(plain, grid, (_BLOCK, _BLOCK))
    return quantization.dequantize(plain, scales.reshape(len(plain), -1, 1))


def _rounding(quant_type: int, static_scale: Tensor | None, group_dtype: torch.dtype | None) -> Rounding:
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
        return lambda x: quantization.rounded_to_fp8(x, quantization.MX_GROUP, FP8, power_of_two=True)
    return lambda x: x


def _activation(kind: int, limit: float | None, *betas: float | None) -> Callable[[Tensor, Tensor], Tensor]:
    if kind == ActivationType.Swiglu:  # gpt-oss's
        most = limit or 7.0
        return lambda gate, up: F.silu(1.702 * gate.clamp(max=most)) / 1.702 * (up.clamp(-most, most) + 1)
    if kind == ActivationType.Situv2:
        return lambda gate, up: situ(gate, up, *(1.0 if beta is None else beta for beta in betas))
    if kind == ActivationType.Gelu:
        return lambda gate, up: F.gelu(gate) * up
    require(kind == ActivationType.Silu, f"fused_moe with the activation {ActivationType(kind).name}")
    return functools.partial(swiglu, limit=limit)


def _outputs(hidden_states: Tensor, w2: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return like(hidden_states, len(hidden_states), w2.shape[1], dtype=dtype)


def _widened(tokens: Tensor, scales: Tensor) -> Tensor:
    """Tokens that were quantized before they were sent to this rank."""
    if tokens.dtype == FP4:
        return quantization.dequantize_mxfp4(tokens, scales)
    require(scales.dtype == torch.float32, "fused_moe with activations in MXFP8")
    groups = scales.reshape(len(tokens), -1) if scales.numel() > 1 else scales.expand(len(tokens), 1)
    return quantization.dequantize(tokens, groups, (1, tokens.shape[1] // groups.shape[1]))


@AITER.computes(
    "aiter.fused_moe",
    check=lambda hidden_states, w1, w2, dtype: checks.fused_moe(w1, w2, dtype or hidden_states.dtype),
    shape=_outputs,
    hints="moe_sorting_dispatch_policy hidden_pad intermediate_pad",
)
def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: int = ActivationType.Silu,
    quant_type: int = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    swiglu_limit: float | None = None,
    gate_mode: str = GateMode.SEPARATED.value,
    quant_dtype_a: torch.dtype | None = None,
    num_local_tokens: Tensor | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
) -> Tensor:
    if num_local_tokens is not None:  # An all-to-all has filled only the first rows.
        count, out = int(num_local_tokens), _outputs(hidden_states, w2, dtype).fill_(torch.nan)
        if hidden_states.element_size() == 1 and a1_scale is not None:
            hidden_states, a1_scale = _widened(hidden_states[:count], a1_scale[:count]).to(out.dtype), None
        routes: Any = (
            topk_weight[:count],
            topk_ids[:count],
            expert_mask,
            activation,
            quant_type,
            doweight_stage1,
        )
        options: Any = {"bias1": bias1, "bias2": bias2, "swiglu_limit": swiglu_limit, "gate_mode": gate_mode}
        options |= {"beta": beta, "linear_beta": linear_beta}
        scales: Any = (w1_scale, w2_scale, a1_scale, a2_scale)
        if count:
            out[:count] = fused_moe(
                hidden_states[:count], w1, w2, *routes, *scales, quant_dtype_a=quant_dtype_a, **options
            )
        return out
    require(hidden_states.element_size() > 1, "fused_moe with activations that are already quantized")
    stand_in_ran("experts", AITER_STAND_IN)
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
    if activation == ActivationType.Situv2:
        asked = (
            dtype
            for dtype, name in ((FP8, "A8W4"), (FP4, "A4W4"))
            if os.environ.get(f"AITER_SITUV2_{name}") == "1"
        )
        group_dtype = next(asked, torch.bfloat16)
    if w1.dtype == FP8:
        group_dtype = FP8
    if not IS_GFX950:  # It has no matrix cores for groups of 32.
        group_dtype = torch.bfloat16
    first, second = (
        _rounding(quant_type, scale, quant_dtype_a or group_dtype) for scale in (a1_scale, a2_scale)
    )
    activate = _activation(activation, swiglu_limit, beta, linear_beta)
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


@AITER.computes("aiter.fused_moe_bf16_asm", shape=lambda hidden_states: like(hidden_states))
def asm_moe_tkw1(
    hidden_states: Tensor,
    *weights_and_routes: Any,
    fc1_scale: Tensor,
    fc2_scale: Tensor,
    expert_mask: Tensor | None = None,
    activation: int = ActivationType.Silu,
) -> Tensor:
    """Llama 4's form, which weighs an expert's input and not its output."""
    how: Any = (expert_mask, activation, QuantType.per_Token, True, fc1_scale, fc2_scale)
    return fused_moe(hidden_states, *weights_and_routes, *how)


AITER.in_place("flydsl_a16w4_gemm1 flydsl_a16w4_gemm2")


@AITER.shapes()
def moe_sorting(
    ids: Tensor, weights: Tensor, experts: int, width: int, dtype: torch.dtype, block: int = 32, *rest: Any
) -> tuple[Tensor, ...]:
    """Each expert's tokens are padded to whole blocks."""
    padded = ids.numel() + experts * block - ids.shape[1]
    blocks, output = like(ids, -(-padded // block)), like(weights, len(ids), width, dtype=dtype)
    return like(ids, padded), like(weights, padded), blocks, like(ids, 2), output


@AITER.shapes()
def moe_situ_epilogue(
    merged: Tensor, *, shared_intermediate_size: int, num_experts: int, routed_latent_size: int, **kwargs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    shared, routed = (
        like(merged, len(merged), width, dtype=torch.bfloat16)
        for width in (shared_intermediate_size, routed_latent_size)
    )
    return shared, like(merged, len(merged), num_experts), routed
