"""The MXFP4 indexer reserves its own workspace, which must not grow with the batched tokens either."""

import torch
from indexer_layers import (
    BATCHED_TOKENS,
    GIB,
    HEAD_DIM,
    HEADS,
    full_batch,
    indexer,
    is_sized_by_batched_tokens,
    server_config,
    zeros,
)

from vrepro_backends import probe


def main() -> None:
    config = server_config()
    from vllm.model_executor.layers.rocm_paged_mxfp4_indexer import RocmSparseAttnIndexer

    layer = indexer(config, RocmSparseAttnIndexer, skip_k_cache_insert=True, use_fp4_cache=True)
    hidden_states, _, _, weights = full_batch()
    values = zeros(BATCHED_TOKENS, HEADS, HEAD_DIM // 2, dtype=torch.uint8)  # two to a byte
    scales = zeros(BATCHED_TOKENS, HEADS, dtype=torch.int32)
    cost = probe.kv_cache_cost(config, lambda: layer(hidden_states, (values, scales), None, weights))
    assert not is_sized_by_batched_tokens(cost), (
        f"the MXFP4 indexer's workspace takes {cost / GIB:.0f} GiB from the KV cache"
    )


if __name__ == "__main__":
    main()
