"""What the probes of the indexer's workspace share: the reported server settings, and a layer to profile."""

import os
from types import SimpleNamespace
from typing import Any

import torch

from vrepro_backends import probe

GIB, MIB = 1 << 30, 1 << 20
HEADS, HEAD_DIM, TOP_K = 16, 128, 128
CONTEXT, BATCHED_TOKENS, SEQUENCES = 1 << 20, 8192, 16


def server_config(context: int = CONTEXT, sequences: int = SEQUENCES, **flags: Any) -> Any:
    os.environ.setdefault("VLLM_ROCM_USE_AITER", "1")
    return probe.config(
        "deepseek-sparse",
        {"max_position_embeddings": context},
        max_model_len=context,
        max_num_seqs=sequences,
        max_num_batched_tokens=BATCHED_TOKENS,
        **flags,
    )


def zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=probe.device())


def indexer(config: Any, layer_class: type, pool: int = 1, **options: Any) -> Any:
    """The layer as a model builds it, scoring pools of `pool` tokens. Profiling never reads its cache."""
    from vllm.v1.attention.backends.mla.indexer import get_max_prefill_buffer_size

    cache = SimpleNamespace(prefix="model.layers.0.self_attn.indexer.k_cache", kv_cache=zeros(0))
    longest = config.model_config.max_model_len // pool
    gathered = get_max_prefill_buffer_size(config) // pool
    chosen = zeros(BATCHED_TOKENS, TOP_K, dtype=torch.int32)
    return probe.layer(
        config, layer_class, cache, HEAD_DIM, "ue8m0", TOP_K, HEAD_DIM, longest, gathered, chosen, **options
    )


def full_batch() -> tuple[torch.Tensor, ...]:
    """The hidden states, FP8 queries, keys and head weights of the batch that vLLM profiles with."""
    from vllm.platforms import current_platform

    keys = zeros(BATCHED_TOKENS, HEAD_DIM)
    queries = zeros(BATCHED_TOKENS, HEADS, HEAD_DIM, dtype=current_platform.fp8_dtype())
    return keys, queries, keys, zeros(BATCHED_TOKENS, HEADS, dtype=torch.float32)


def is_sized_by_batched_tokens(cost: int) -> bool:
    """Decode logits need a row for each sequence. The keys gathered for a prefill add a few GiB."""
    needed, oversized = (rows * CONTEXT * 4 for rows in (SEQUENCES, BATCHED_TOKENS))
    print(f"The indexer takes {cost / GIB:.2f} GiB; its decode logits need {needed // MIB} MiB.")
    return cost > oversized / 2
