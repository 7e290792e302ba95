"""The tensors of each architecture's checkpoint, filled at random.

The names are those of the published checkpoints, which both vLLM and transformers load. They are
listed here because building transformers' model would tie a miniature to one version of it.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import torch

ARCHITECTURES = (
    "DeepseekV3ForCausalLM",
    "DeepseekV32ForCausalLM",
    "Glm5NextForCausalLM",
    "GlmMoeDsaForCausalLM",
    "LlamaForCausalLM",
)
_KEPT_IN_FP32 = ("A_log", "dt_bias", "e_score_correction_bias", "_base", "_scale")

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _mlp(width: int, inner: int) -> Shapes:
    return {
        "gate_proj.weight": (inner, width),
        "up_proj.weight": (inner, width),
        "down_proj.weight": (width, inner),
    }


def _experts(config: Config) -> Shapes:
    width, inner, experts = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    shapes: Shapes = {"gate.weight": (experts, width), "gate.e_score_correction_bias": (experts,)}
    for expert in range(experts):
        shapes |= _under(f"experts.{expert}", _mlp(width, inner))
    return shapes | _under("shared_experts", _mlp(width, inner * config["n_shared_experts"]))


def _dense_attention(config: Config) -> Shapes:
    width, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    return {
        "q_proj.weight": (queries, width),
        "k_proj.weight": (keys, width),
        "v_proj.weight": (keys, width),
        "o_proj.weight": (width, queries),
    }


def _latent_attention(config: Config) -> Shapes:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    return {
        "q_a_proj.weight": (q_rank, width),
        "q_a_layernorm.weight": (q_rank,),
        "q_b_proj.weight": (heads * (plain + rotary), q_rank),
        "kv_a_proj_with_mqa.weight": (kv_rank + rotary, width),
        "kv_a_layernorm.weight": (kv_rank,),
        "kv_b_proj.weight": (heads * (plain + value), kv_rank),
        "o_proj.weight": (width, heads * value),
    }


def _indexer(config: Config) -> Shapes:
    width, heads, head = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    shapes: Shapes = {
        "wq_b.weight": (heads * head, config["q_lora_rank"]),
        "wk.weight": (head, width),
        "k_norm.weight": (head,),
        "k_norm.bias": (head,),
        "weights_proj.weight": (heads, width),
    }
    if pool := config.get("index_kpool"):
        shapes |= {"index_kpool_compress_ape": (pool, head), "index_kpool_compress_gate": (head, width)}
    return shapes


def _linear_attention(config: Config) -> Shapes:
    width, heads, head = config["hidden_size"], config["linear_num_heads"], config["linear_head_dim"]
    inner = heads * head
    shapes: Shapes = {
        "A_log": (heads,),
        "dt_bias": (inner,),
        "b_proj.weight": (heads, width),
        "o_norm.weight": (head,),
        "o_proj.weight": (width, inner),
    }
    for name in "qkv":
        shapes[f"{name}_proj.weight"] = (inner, width)
        shapes[f"{name}_conv1d.weight"] = (inner, 1, config["linear_conv_kernel_dim"])
    for gate in "fg":
        shapes |= {f"{gate}_a_proj.weight": (head, width), f"{gate}_b_proj.weight": (inner, head)}
    return shapes


def _hyper_connections(config: Config) -> Shapes:
    streams = config["hc_mult"]
    mixes = (2 + streams) * streams
    sizes = {"fn": (mixes, streams * config["hidden_size"]), "base": (mixes,), "scale": (3,)}
    return {f"hc_{site}_{name}": shape for site in ("attn", "ffn") for name, shape in sizes.items()}


def _layer(config: Config, number: int) -> Iterator[Shapes]:
    width = config["hidden_size"]
    yield {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    if "hc_mult" in config:
        yield _hyper_connections(config)

    if "layer_types" in config and config["layer_types"][number] == "linear_attention":
        yield _under("self_attn", _linear_attention(config))
    elif "kv_lora_rank" in config:
        yield _under("self_attn", _latent_attention(config))
        if "index_topk" in config:
            yield _under("self_attn.indexer", _indexer(config))
    else:
        yield _under("self_attn", _dense_attention(config))

    has_experts = "n_routed_experts" in config and number >= config["first_k_dense_replace"]
    yield _under("mlp", _experts(config) if has_experts else _mlp(width, config["intermediate_size"]))


def _random(name: str, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """Sized to keep activations near 1, so that every layer shows in the logits."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    noise = torch.randn(shape, generator=generator)
    if name.endswith("embed_tokens.weight"):
        values = noise
    elif len(shape) > 1:
        values = noise * shape[-1] ** -0.5
    elif name.endswith(("norm.weight", "_scale")):
        values = 1 + noise / 10
    elif name.endswith("dt_bias"):
        values = noise - 4  # a slow decay, so that the recurrent state matters
    else:
        values = noise / 10
    return values if name.endswith(_KEPT_IN_FP32) else values.bfloat16()


def random_weights(config: Config, seed: int) -> dict[str, torch.Tensor]:
    table = (config["vocab_size"], config["hidden_size"])
    shapes: Shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = table
    for number in range(config["num_hidden_layers"]):
        for part in _layer(config, number):
            shapes |= _under(f"model.layers.{number}", part)
    return {name: _random(name, shape, seed) for name, shape in shapes.items()}
