"""What Glm5Next's pooled indexer reserves while vLLM profiles must hold the largest decode step."""

import os

import torch
from indexer_layers import HEAD_DIM, HEADS, full_batch, indexer, server_config, zeros

from vrepro_backends import probe

# Fewer rows would fit, by luck, into the buffer that is reserved for a prefill's keys.
SEQUENCES, DRAFT_TOKENS = 1024, 5
ROWS = SEQUENCES * (1 + DRAFT_TOKENS)
CONTEXT, POOL, BLOCK_SIZE = 4096, 4, 64


def take_decode_logits() -> None:
    """Take from the workspace what a decode step of every sequence takes."""
    if os.environ.get("VREPRO_BACKEND") == "bundled":
        from vllm.v1.worker.workspace import current_workspace_manager

        current_workspace_manager().get_simultaneous(((ROWS, CONTEXT // POOL), torch.float32))
        return
    from vllm.v1.attention.ops.rocm_aiter_mla_sparse import rocm_fp8_paged_mqa_logits

    _, queries, _, weights = full_batch()
    queries = queries[:ROWS].view(SEQUENCES, 1 + DRAFT_TOKENS, HEADS, HEAD_DIM)
    cache = zeros(1, BLOCK_SIZE, 1, HEAD_DIM + 4, dtype=torch.uint8)
    pages = zeros(SEQUENCES, 1, dtype=torch.int32)
    lengths = pages[:, 0] + 1 + DRAFT_TOKENS
    rocm_fp8_paged_mqa_logits(queries, cache, weights[:ROWS], lengths, pages, None, CONTEXT // POOL)


def main() -> None:
    drafts = {"method": "ngram", "num_speculative_tokens": DRAFT_TOKENS, "prompt_lookup_max": 4}
    config = server_config(CONTEXT, SEQUENCES, speculative_config=drafts)
    from vllm.v1.worker.workspace import lock_workspace

    try:
        from vllm.models.glm5next.amd.sparse_indexer import SparseAttnIndexerKpool
    except ModuleNotFoundError:  # 0.30
        from vllm.model_executor.layers.sparse_attn_indexer_kpool import SparseAttnIndexerKpool

    layer, batch = indexer(config, SparseAttnIndexerKpool, POOL), full_batch()
    pooling = {
        "gate_score": batch[2],
        "compress_ape": zeros(POOL, HEAD_DIM),
        "index_kpool": POOL,
        "positions": zeros(len(batch[2]), dtype=torch.int64),
    }
    probe.kv_cache_cost(config, lambda: layer(*batch, **pooling))
    lock_workspace()  # as a server does before its first request; vLLM then refuses to let it grow
    with probe.one_step(config):
        take_decode_logits()
    print(f"The reserved workspace holds a decode step of {ROWS} tokens.")


if __name__ == "__main__":
    main()
