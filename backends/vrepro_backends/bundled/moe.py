"""MoE routing: grouped top-k, with the fused shared experts appended. The expert GEMMs stay vLLM's."""

from typing import Any

import torch
import vllm.envs
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter

from vrepro_backends import events
from vrepro_backends.bundled.dispatch import hand_back, kernel

OP = "moe_routing"
_FUSION = "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS"
# vLLM gives a model with a single group one of the last two.
_REPLACEABLE = ("GroupedTopKRouter", "FusedTopKBiasRouter", "FusedTopKRouter")


class Router(BaseRouter):
    """Takes the place of a layer's router. No custom-op switch or compile mode chooses its path."""

    def __init__(self, layer: Any) -> None:
        replaced = layer.router
        super().__init__(replaced.top_k, replaced.global_num_experts, eplb_state=replaced.eplb_state)
        self._replaced, self._parallel = replaced, layer.moe_config.moe_parallel_config
        self._separate = layer.shared_experts is not None
        self.num_fused_shared_experts = _fused_experts(layer)
        # Where the layer scales its whole output, the shared experts' part must come out unscaled.
        self._shared_weight = 1.0 / layer.routed_scaling_factor

    @property
    def routing_method_type(self) -> Any:
        return self._replaced.routing_method_type

    def _compute_routing(
        self, hidden_states: torch.Tensor, router_logits: torch.Tensor, indices_type: Any, **_: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        settings = self._replaced
        weights, ids = kernel(OP, "routing.grouped_topk")(
            router_logits,
            self.top_k,
            getattr(settings, "num_expert_group", 1),
            getattr(settings, "topk_group", 1),
            bias=getattr(settings, "e_score_correction_bias", None),
            scoring=settings.scoring_func,
            renormalize=settings.renormalize,
            routed_scale=getattr(settings, "routed_scaling_factor", 1.0),
            shared_experts=self.num_fused_shared_experts,
            shared_weight=self._shared_weight,
        )
        events.op_ran("experts", "vllm")
        if self._separate:
            events.op_ran("shared_expert", "vllm/separate")
        if not self.num_fused_shared_experts:
            return weights, ids
        events.op_ran("shared_expert", "bundled/fused")
        return self._once_over_ranks(weights, ids) if self._parallel.use_ep else (weights, ids)

    def _once_over_ranks(self, weights: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Expert-parallel ranks each hold the whole shared expert and add their outputs up.

        So they take the tokens in turn. The others get an id that vLLM's expert mask gives to no rank;
        AITER expects one more column of it.
        """
        nobody = self.global_num_experts + self.num_fused_shared_experts
        turn = torch.arange(len(ids), device=ids.device) % self._parallel.ep_size
        ids[:, self.top_k :].masked_fill_((turn != self._parallel.ep_rank)[:, None], nobody)
        pad = torch.nn.functional.pad
        return pad(weights, (0, 1)), pad(ids, (0, 1), value=nobody)


def _fused_experts(layer: Any) -> int:
    return layer.routed_experts.expert_map_manager.num_fused_shared_experts


def _why_not_ours(layer: Any) -> str | None:
    router = layer.router
    if layer.is_monolithic:
        return "the experts' kernel routes by itself"
    if type(router).__name__ not in _REPLACEABLE or not layer.routed_experts.use_grouped_topk:
        return "the model does not use grouped top-k"
    if router.scoring_func not in ("sigmoid", "softmax"):
        return f"the model scores experts by {router.scoring_func}"
    if any(getattr(router, name, None) is not None for name in ("_hash_indices_table", "bias_vl")):
        return "the model routes by token id too"
    if layer.moe_config.num_logical_experts % getattr(router, "num_expert_group", 1):
        return "the groups of experts are not of one size"
    if _fused_experts(layer) and layer.shared_expert_gate is not None:
        return "the shared expert has a gate"
    return None


def _refuse_fusion(layer: Any, why: str) -> ValueError:
    return ValueError(
        f"{_FUSION} is on, but the shared expert of {layer.layer_name} would not be routed: {why}. "
        f"Set {_FUSION}=0 to run it as a separate MLP."
    )


def take_over(layer: Any) -> None:
    """Give a freshly built MoE layer our router, and refuse a fusion that would not happen."""
    fused = _fused_experts(layer)
    if getattr(vllm.envs, _FUSION) and not fused and layer.shared_experts is not None:
        if not (vllm.envs.VLLM_ROCM_USE_AITER and vllm.envs.VLLM_ROCM_USE_AITER_MOE):
            raise _refuse_fusion(layer, "fusion needs VLLM_ROCM_USE_AITER=1 and VLLM_ROCM_USE_AITER_MOE=1")
        raise _refuse_fusion(
            layer, "vLLM does not fuse it for this model, quantization, GPU or parallel layout"
        )
    if fused and layer.router.eplb_state is not None:
        raise _refuse_fusion(layer, "expert load balancing has no place for its id")

    reason = _why_not_ours(layer)
    if reason is None:
        events.replaced(type(layer.router).__name__)
        layer.router = Router(layer)
        return
    if fused and (layer.is_monolithic or not getattr(layer.router, "num_fused_shared_experts", 0)):
        raise _refuse_fusion(layer, reason)
    hand_back(OP, reason)
    events.op_ran("experts", "vllm")
    if fused or layer.shared_experts is not None:
        events.op_ran("shared_expert", "vllm/fused" if fused else "vllm/separate")
