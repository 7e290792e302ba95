"""At a context of 1M tokens, the indexer must not reserve decode logits for every batched token."""

from indexer_layers import GIB, full_batch, indexer, is_sized_by_batched_tokens, server_config

from vrepro_backends import probe


def main() -> None:
    config = server_config()
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

    layer, batch = indexer(config, SparseAttnIndexer), full_batch()
    cost = probe.kv_cache_cost(config, lambda: layer(*batch))
    assert not is_sized_by_batched_tokens(cost), (
        f"the indexer's workspace takes {cost / GIB:.0f} GiB from the KV cache"
    )


if __name__ == "__main__":
    main()
