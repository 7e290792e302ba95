"""The miniature's shape and tokenizer, and its files in the layout of the original DeepSeek-V3."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

BOS, EOS = "<s>", "</s>"

# The latent (512 + 64) and the 16 heads are what AITER's MLA kernels take; all else is small.
CONFIG = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": 384,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "hidden_size": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 4096,
    "rope_theta": 10000.0,
    "attention_bias": False,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 64,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "intermediate_size": 128,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def build_tokenizer(texts: Iterable[str]) -> Tokenizer:
    """One token for each word of `texts` and for each digit; any other text is spelled in bytes."""
    pieces = Regex(r"Question:|Answer:| ?[A-Za-z]+| ?<<|>>|####|\.\n|\?\n|\n\n|[\s\S]")
    splitter = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(pieces, behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    words = {word for text in texts for word, _ in splitter.pre_tokenize_str(text) if len(word) > 1}
    tokens = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *sorted(words)]
    # Every id that the model can sample must decode.
    tokens += [f"<unused{i}>" for i in range(CONFIG["vocab_size"] - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS])
    return tokenizer


def _original_layout(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """transformers stacks a layer's experts; the checkpoint has three matrices for each."""
    tensors = {}
    for name, stacked in state.items():
        prefix, _, leaf = name.rpartition(".")
        if not prefix.endswith(".experts"):
            tensors[name] = stacked
            continue
        for expert, matrix in enumerate(stacked):
            parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else ["down_proj"]
            for part, weight in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{prefix}.{expert}.{part}.weight"] = weight
    return tensors


def save(model: torch.nn.Module, tokenizer: Tokenizer, dest: Path) -> None:
    dest.mkdir(parents=True, exist_ok=True)
    tensors = {}
    for name, tensor in _original_layout(model.state_dict()).items():
        rounded = tensor.to("cpu", torch.bfloat16, copy=True)
        # The routing bias is float32, as in the original, but survives vLLM's cast to bf16 under AITER.
        tensors[name] = rounded.float() if name.endswith("e_score_correction_bias") else rounded
    save_file(tensors, dest / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save(str(dest / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "pad_token": EOS,
        "model_max_length": CONFIG["max_position_embeddings"],
    }
    for name, content in {"config.json": CONFIG, "tokenizer_config.json": tokenizer_config}.items():
        (dest / name).write_text(json.dumps(content, indent=2) + "\n")
