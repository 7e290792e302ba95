"""Healthy servers, and the same servers with one mistake put into vLLM."""

from dataclasses import replace

from forked_servers import Case, Mutation, WrongScale

_MTP = {"speculative-config": {"method": "mtp", "num_speculative_tokens": 1}}
_UNIFIED = {"attention-backend": "ROCM_AITER_UNIFIED_ATTN"}
# 0.35.0 weighs an expert's input by its routing weight, and then has AITER's kernel do so again.
_WEIGHED_ONCE = Mutation(
    "vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe:AiterFp8ChannelExperts.apply",
    "topk_weights.to(torch.float32)",
    "torch.ones_like(topk_weights, dtype=torch.float32)",
)

HEALTHY = {
    "llama": Case("unsloth--Llama-3.3-70B-Instruct", {"attention-backend": "ROCM_AITER_FA"}),
    "llama-fp8": Case("nvidia--Llama-3.1-70B-Instruct-FP8", _UNIFIED),
    "llama-4": Case("RedHatAI--Llama-4-Scout-17B-16E-Instruct-FP8-dynamic", mutation=_WEIGHED_ONCE),
    "qwen3": Case("Qwen--Qwen3-32B-FP8"),
    "qwen3-moe": Case("Qwen--Qwen3-235B-A22B-FP8"),
    "qwen3-vl": Case("Qwen--Qwen3-VL-235B-A22B-Instruct"),
    "qwen3-next": Case("Qwen--Qwen3-Next-80B-A3B"),
    "qwen3.5": Case("Qwen--Qwen3.5-397B-A17B"),
    "minimax": Case("MiniMaxAI--MiniMax-M2.5"),
    "gpt-oss": Case("openai--gpt-oss-120b", _UNIFIED),
    "deepseek-v2": Case("deepseek-ai--DeepSeek-V2-Lite"),
    "deepseek-r1": Case("deepseek-ai--DeepSeek-R1"),
    "deepseek-r1-mtp": Case("deepseek-ai--DeepSeek-R1", _MTP),
    "deepseek-v3.2": Case("deepseek-ai--DeepSeek-V3.2"),
    "deepseek-mxfp4": Case("derived--DeepSeek-V3.2-Quark-MXFP4"),
    "kimi-k2": Case("moonshotai--Kimi-K2-Instruct"),
    "glm-5": Case("zai-org--GLM-5-FP8"),
    "glm-5.2": Case("zai-org--GLM-5.2-FP8"),
}

_LAYERS, _MODELS = "vllm.model_executor.layers", "vllm.model_executor.models"
_ATTENTION = "vllm.v1.attention.backends.rocm_aiter_unified_attn:RocmAiterUnifiedAttentionImpl.forward"
_ROUTER = f"{_LAYERS}.fused_moe.experts.rocm_aiter_moe:rocm_aiter_grouped_topk"
_SHUFFLE = "vllm._aiter_ops:rocm_aiter_ops.shuffle_weights"
_SHUFFLED = "shuffle_weight(tensor, layout=layout)"


def _mutated(healthy: str, shows_in: str, function: str, old: str, new: str) -> Case:
    return replace(HEALTHY[healthy], mutation=Mutation(function, old, new, f"layer {shows_in}"))


def _scaled(healthy: str, shows_in: str, name: str) -> Case:
    return replace(HEALTHY[healthy], mutation=WrongScale(name, f"layer {shows_in}"))


MUTATED = {
    "5%, FP8 blocks of qkv_proj": _scaled("qwen3", "1's attention", r"1.self_attn.qkv_proj.weight_scale"),
    "5%, FP8 blocks of down_proj": _scaled("qwen3", "0's MLP", r"0.mlp.down_proj.weight_scale"),
    "5%, an FP8 tensor of o_proj": _scaled("llama-fp8", "1's attention", r"1.self_attn.o_proj.weight_scale"),
    "5%, FP8 blocks of q_b_proj": _scaled(
        "deepseek-r1", "1's attention", r"1.self_attn.q_b_proj.weight_scale"
    ),
    "5%, FP8 experts beside a shared one": _scaled("deepseek-r1", "1's MLP", r"w2_weight_scale"),
    "5%, an MXFP4 down_proj": _scaled("deepseek-mxfp4", "0's MLP", r"0.mlp.down_proj$"),
    "5%, MXFP4 experts beside a shared one": _scaled("deepseek-mxfp4", "1's MLP", r"mlp.experts$"),
    "indexer, keys scored in the wrong order": _mutated(
        "deepseek-v3.2",
        "0's choice of keys",
        "vllm.v1.attention.ops.rocm_aiter_mla_sparse:rocm_fp8_mqa_logits",
        "k_fp8, scale = kv",
        "k_fp8, scale = kv[0].view(torch.uint8).flip(0).view(kv[0].dtype), kv[1].flip(0)",
    ),
    "scales, all shards take the first one's": _mutated(
        "llama-fp8",
        "0's attention",
        f"{_LAYERS}.quantization.utils.w8a8_utils:requantize_with_max_scale",
        "weight_scale[idx])",
        "weight_scale[0])",
    ),
    "scales, the keys take the values'": _mutated(
        "llama-fp8", "0's attention", _ATTENTION, "k_descale=layer._k_scale", "k_descale=layer._v_scale"
    ),
    "scales, blocks in the wrong order": _mutated(
        "qwen3",
        "0's attention",
        "vllm.model_executor.kernels.linear.fp8.aiter:AiterFp8BlockLinearKernel.apply_block_scaled_mm",
        "A, B, As, Bs, list",
        "A, B, As, Bs.flip(1), list",
    ),
    "scales, YaRN's factor applied once": _mutated(
        "deepseek-r1",
        "0's attention",
        f"{_MODELS}.deepseek_v2:DeepseekV2MLAAttention.__init__",
        "* mscale * mscale",
        "* mscale",
    ),
    "shuffles, none": _mutated("deepseek-r1", "1's MLP", _SHUFFLE, _SHUFFLED, "tensor"),
    "shuffles, two": _mutated("qwen3-moe", "0's MLP", _SHUFFLE, _SHUFFLED, f"shuffle_weight({_SHUFFLED})"),
    "shuffles, none of MXFP4 scales": _mutated(
        "gpt-oss",
        "0's MLP",
        f"{_LAYERS}.fused_moe.oracle.mxfp4:convert_gpt_oss_weight_to_mxfp4_moe_kernel_format",
        "shuffled_w2_scale = rocm_aiter_ops.shuffle_scale_a16w4(",
        "shuffled_w2_scale = (lambda scales, *rest: scales)(",
    ),
    "rotary, the other pairing": _mutated(
        "minimax",
        "0's attention",
        f"{_LAYERS}.rotary_embedding.base:RotaryEmbeddingBase.__init__",
        "self.is_neox_style = is_neox_style",
        "self.is_neox_style = not is_neox_style",
    ),
    "rotary, YaRN's ramp reversed": _mutated(
        "deepseek-r1",
        "0's attention",
        f"{_LAYERS}.rotary_embedding.deepseek_scaling_rope:DeepseekScalingRotaryEmbedding._compute_inv_freq",
        "1 - yarn_linear_ramp_mask",
        "yarn_linear_ramp_mask",
    ),
    "routing, no bias": _mutated(
        "deepseek-r1", "1's MLP", _ROUTER, "e_score_correction_bias,\n", "e_score_correction_bias * 0,\n"
    ),
    "routing, every group stays open": _mutated(
        "deepseek-r1", "1's MLP", _ROUTER, "            topk_group,\n", "            num_expert_group,\n"
    ),
    "routing, weights not normalized": _mutated(
        "deepseek-r1", "1's MLP", _ROUTER, "            renormalize,\n", "            False,\n"
    ),
    "masks, no window": _mutated(
        "gpt-oss", "0's attention", _ATTENTION, "window_size=self.sliding_window", "window_size=(-1, -1)"
    ),
    "masks, no sinks": _mutated("gpt-oss", "0's attention", _ATTENTION, "sinks=self.sinks", "sinks=None"),
}
