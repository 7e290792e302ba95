"""Configs of published models, written from the sizes in their model cards and papers."""

import json

FP8_BLOCKS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [128, 128],
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
_FP8_CHANNELS = {"dtype": "fp8_e4m3", "qscheme": "per_channel"}
QUARK_WITH_ALGORITHMS = {
    "quant_method": "quark",
    "algo_config": [{"name": "awq", "scaling_layers": []}],
    "exclude": ["lm_head", "re:.*visual.*"],
    "export": {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"},
    "layer_quant_config": {},
    "layer_type_quant_config": {},
    "global_quant_config": {
        "weight": _FP8_CHANNELS | {"is_dynamic": False, "ch_axis": 0},
        "input_tensors": _FP8_CHANNELS | {"is_dynamic": True, "ch_axis": 1},
    },
}


def _model(architecture, model_type, *, layers, width, heads, kv_heads, mlp, vocabulary, context, **more):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        **more,
    }


LLAMA_8B = _model(
    "LlamaForCausalLM",
    "llama",
    layers=32,
    width=4096,
    heads=32,
    kv_heads=8,
    mlp=14336,
    vocabulary=128256,
    context=8192,
)
LLAMA_EAGLE3 = LLAMA_8B | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
}
QWEN3_30B = _model(
    "Qwen3MoeForCausalLM",
    "qwen3_moe",
    layers=48,
    width=2048,
    heads=32,
    kv_heads=4,
    mlp=6144,
    vocabulary=151936,
    context=40960,
) | {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
QWEN3_30B_FP8 = QWEN3_30B | {"quantization_config": FP8_BLOCKS}
DEEPSEEK_R1 = _model(
    "DeepseekV3ForCausalLM",
    "deepseek_v3",
    layers=61,
    width=7168,
    heads=128,
    kv_heads=128,
    mlp=18432,
    vocabulary=129280,
    context=163840,
) | {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 1,
    "quantization_config": FP8_BLOCKS,
}
KIMI_K2 = DEEPSEEK_R1 | {
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "vocab_size": 163840,
}
GLM_5 = KIMI_K2 | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 78,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "vocab_size": 154880,
    "index_topk": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "indexer_rope_interleave": True,
}
# transformers' defaults for the type are the published model's sizes.
GLM_5_3_FLASH = {
    "architectures": ["Glm5NextForCausalLM"],
    "model_type": "glm5_next_text",
    "dtype": "bfloat16",
    "vocab_size": 154880,
    "max_position_embeddings": 1048576,
    "num_hidden_layers": 45,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 288,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "index_topk": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_kpool": 16,
    "linear_num_heads": 64,
    "linear_head_dim": 128,
    "hc_mult": 4,
    "mhc": True,  # vLLM 0.35.0 reads it, and transformers has no default
    "first_k_dense_replace": 3,
    "layer_types": [
        "deepseek_sparse_attention" if layer % 4 == 3 else "linear_attention" for layer in range(45)
    ],
    "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 42,
}
QWEN3_VL_8B = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "dtype": "bfloat16",
    "image_token_id": 151655,
    "video_token_id": 151656,
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
    "text_config": {
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 12288,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 5e6,
            "mrope_section": [24, 20, 20],
            "mrope_interleaved": True,
        },
    },
    "vision_config": {
        "depth": 27,
        "hidden_size": 1152,
        "out_hidden_size": 4096,
        "patch_size": 16,
        "spatial_merge_size": 2,
    },
}
DEEPSEEK_V3_2 = DEEPSEEK_R1 | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
DEEPSEEK_V3_2 |= {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
_SIZES = {"layers": 4, "heads": 64, "kv_heads": 8, "context": 131072}
_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
# These have four layers: enough for one of each kind.
DEEPSEEK_V4_FLASH = _model(
    "DeepseekV4ForCausalLM",
    "deepseek_v4",
    **_SIZES | {"kv_heads": 1},
    width=4096,
    mlp=2048,
    vocabulary=129280,
) | {
    **{"head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8},
    **{"index_topk": 512, "index_n_heads": 64, "index_head_dim": 128, "sliding_window": 128},
    **{"compress_ratios": [0, 0, 4, 128, 0], "compress_rope_theta": 160000, "rope_theta": 10000},
    **{"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "rms_norm_eps": 1e-6, "hidden_act": "silu"},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 6, "num_hash_layers": 3},
    **{"moe_intermediate_size": 2048, "expert_dtype": "fp4", "swiglu_limit": 10.0, "norm_topk_prob": True},
    **{"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "routed_scaling_factor": 1.5},
    "rope_scaling": _YARN | {"factor": 16, "original_max_position_embeddings": 65536},
    "quantization_config": FP8_BLOCKS | {"scale_fmt": "ue8m0"},
}
GPT_OSS = _model("GptOssForCausalLM", "gpt_oss", **_SIZES, width=2880, mlp=2880, vocabulary=201088) | {
    **{"head_dim": 64, "num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7.0},
    "quantization_config": {"quant_method": "mxfp4"},
}
MINIMAX_M2 = _model(
    "MiniMaxM2ForCausalLM", "minimax_m2", **_SIZES | {"heads": 48}, width=3072, mlp=1536, vocabulary=200064
) | {
    **{"head_dim": 128, "rotary_dim": 64, "num_local_experts": 256, "num_experts_per_tok": 8},
    **{"scoring_func": "sigmoid", "use_routing_bias": True, "quantization_config": FP8_BLOCKS},
}
LLAMA_70B = _model("LlamaForCausalLM", "llama", **_SIZES, width=8192, mlp=28672, vocabulary=128256)
QWEN3_235B = QWEN3_30B_FP8 | {"hidden_size": 4096, "num_attention_heads": 64, "moe_intermediate_size": 1536}
QWEN3_5 = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "dtype": "bfloat16",
    "text_config": {
        **{"num_hidden_layers": 4, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 2},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 64, "max_position_embeddings": 262144},
        **{"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 1024},
        "shared_expert_intermediate_size": 1024,
        "rope_parameters": {
            **{"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
            **{"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        },
    },
    "vision_config": QWEN3_VL_8B["vision_config"] | {"depth": 2},
}


def shallow(config, layers=4):
    """The same widths in fewer layers, for a test that is about something else."""
    return config | {"num_hidden_layers": layers}


def write(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


# For each model of the shipped recipes.
RECIPE_MODELS = {
    "deepseek-ai/DeepSeek-R1": shallow(DEEPSEEK_R1),
    "deepseek-ai/DeepSeek-V3.2": shallow(DEEPSEEK_V3_2),
    "deepseek-ai/DeepSeek-V4-Flash": DEEPSEEK_V4_FLASH,
    "zai-org/GLM-5-FP8": shallow(GLM_5),
    "openai/gpt-oss-120b": GPT_OSS,
    "moonshotai/Kimi-K2-Instruct": shallow(KIMI_K2, 2),
    "unsloth/Llama-3.3-70B-Instruct": LLAMA_70B,
    "MiniMaxAI/MiniMax-M2.5": MINIMAX_M2,
    "Qwen/Qwen3-235B-A22B-FP8": shallow(QWEN3_235B, 2),
    "Qwen/Qwen3.5-397B-A17B": QWEN3_5,
}
