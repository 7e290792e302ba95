"""Glm5Next's indexer: it scores pools of tokens, and always keeps the pool that is not yet full."""

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture

from vrepro_backends.bundled.indexer import Indexer
from vrepro_backends.ops import key_pools


class PooledIndexer(Indexer):
    tail_cache: Any

    @eager_break_during_capture
    def _launch(
        self,
        q_quant: torch.Tensor,
        k: torch.Tensor,
        weights: torch.Tensor,
        *,
        gate_score: torch.Tensor,
        compress_ape: torch.Tensor,
        index_kpool: int,
        positions: torch.Tensor,
    ) -> None:
        step = self._step(self.k_cache)
        if step is None:
            self._reserve(k.device)
            return
        tokens = len(step.slot_mapping)
        self._cache_pools(k[:tokens], gate_score[:tokens], compress_ape, step, q_quant.dtype)

        pools = torch.full((tokens, self.topk_tokens // index_kpool), -1, dtype=torch.int32, device=k.device)
        self._select(q_quant, weights, step, pools)
        chosen = key_pools.tokens_of_pools(pools, positions[:tokens], index_kpool)
        self.topk_indices_buffer[: len(q_quant)] = -1
        self.topk_indices_buffer[:tokens, : chosen.shape[1]] = chosen

    def _cache_pools(
        self,
        keys: torch.Tensor,
        gates: torch.Tensor,
        position_bias: torch.Tensor,
        step: Any,
        dtype: torch.dtype,
    ) -> None:
        """Cache the pools that this step finishes, and remember the tokens of those that it does not."""
        pool, slots = len(position_bias), step.slot_mapping
        ring_slots = self._step(self.tail_cache).slot_mapping[: len(keys)]
        key_ring, gate_ring = self.tail_cache.kv_cache.unbind(1)
        # Only a pool's last token has a slot. Bounding their number saves asking the device for it.
        last_tokens = slots.topk(min(len(slots), len(slots) // pool + len(step.seq_lens))).indices
        pooled = key_pools.pooled_keys(
            key_pools.pool_members(last_tokens, keys, key_ring, ring_slots, pool),
            key_pools.pool_members(last_tokens, gates, gate_ring, ring_slots, pool),
            position_bias,
        )
        self._cache_keys(pooled, slots[last_tokens], dtype)
        key_pools.remember(keys, key_ring, ring_slots)
        key_pools.remember(gates, gate_ring, ring_slots)
