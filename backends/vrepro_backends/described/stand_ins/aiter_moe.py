"""AITER's expert routing and fused MoE, for weights that are not quantized."""

import enum
import functools
from typing import Any

import torch

from vrepro_backends.events import stand_in_ran
from vrepro_backends.ops import routing
from vrepro_backends.ops.experts import expert_mlps, swiglu

from ..memory_check import indices as check
from . import AITER, require, stand_in

ActivationType = enum.IntEnum("ActivationType", "No Silu Gelu Swiglu", start=-1)
QuantType = enum.IntEnum("QuantType", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128", start=0)


class GateMode(enum.Enum):
    SEPARATED = "separated"
    INTERLEAVE = "interleave"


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
    how = {"bias": correction_bias, "renormalize": need_renorm, "routed_scale": routed_scaling_factor}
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
    require(not num_shared_experts, "topk_softmax with gated shared experts")
    _route(gating_output, topk_weights, topk_indices, 1, 1, scoring="softmax", renormalize=need_renorm)


@stand_in()
def shuffle_weight(weight: torch.Tensor, layout: tuple[int, int] = (16, 16)) -> torch.Tensor:
    """AITER reorders weights for its matrix cores. The stand-in for `fused_moe` reads them as they are."""
    return weight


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
    *scales: torch.Tensor | None,
    dtype: torch.dtype | None = None,
    swiglu_limit: float | None = None,
    gate_mode: str = GateMode.SEPARATED.value,
) -> torch.Tensor:
    require(quant_type == QuantType.No and all(scale is None for scale in scales), "quantized fused_moe")
    plain_swiglu = activation == ActivationType.Silu and gate_mode == GateMode.SEPARATED.value
    require(plain_swiglu, "fused_moe with this activation")
    stand_in_ran("experts", AITER)
    # vLLM routes padding to the expert -1.
    experts = w1 if expert_mask is None else expert_mask
    check.inside("fused_moe", "expert", topk_ids.masked_fill(topk_ids == -1, 0), len(experts), experts)
    # The mask marks this rank's experts, whose weights lie in the same order.
    places = None if expert_mask is None else (expert_mask.cumsum(0) - 1).masked_fill(expert_mask == 0, -1)
    return expert_mlps(
        hidden_states,
        w1,
        w2,
        topk_weight,
        topk_ids,
        expert_map=places,
        activation=functools.partial(swiglu, limit=swiglu_limit),
        weight_on_input=doweight_stage1,
    ).to(dtype or hidden_states.dtype)
