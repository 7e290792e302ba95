"""What our attention backends know about one step's batch."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

from vrepro_backends.bundled.dispatch import preferences
from vrepro_backends.ops.paging import owners


@dataclass
class Batch:
    """Fields that vLLM's layers read keep vLLM's names."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: torch.Tensor  # [requests + 1]
    seq_lens: torch.Tensor  # [requests], this step's tokens included
    block_table: torch.Tensor  # [requests, blocks]
    slot_mapping: torch.Tensor  # [tokens]
    decode_tokens: int  # those in front of the first prefill
    requests: torch.Tensor | None = None  # [tokens]: whose each token is, for sparse attention

    # vLLM's MLA layer sends "decode" tokens through the latent space. We want that for all of them.
    num_prefills = 0
    prefill = None
    shardq = None

    @property
    def num_decodes(self) -> int:
        return len(self.seq_lens)

    @property
    def num_decode_tokens(self) -> int:
        return self.num_actual_tokens

    @property
    def decode(self) -> "Batch":
        return self


class BatchBuilder(AttentionMetadataBuilder):
    """It launches nothing: the kernels read vLLM's own buffers, so a decode step can be captured whole."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # Decodes, speculative ones too, have kernels of their own, and so go to the front of a batch.
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """The torch ops read lengths on the host, so vLLM must run those between piecewise graphs."""
        has_kernels = "triton" in preferences(vllm_config.device_config.device)
        return cls._cudagraph_support if has_kernels else AttentionCGSupport.NEVER

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        common = common_attn_metadata
        return Batch(
            num_actual_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            max_seq_len=common.max_seq_len,
            query_start_loc=common.query_start_loc,
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
            decode_tokens=self._decode_tokens(common),
        )

    def _decode_tokens(self, common: CommonAttentionMetadata) -> int:
        if common.max_query_len > self.reorder_batch_threshold:
            for start, stop in itertools.pairwise(common.query_start_loc_cpu.tolist()):
                if stop - start > self.reorder_batch_threshold:
                    return start
        return common.num_actual_tokens


class SparseBatchBuilder(BatchBuilder):
    """It also lists each token's request, by which every layer turns chosen positions into slots."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # A captured graph reads this at a fixed address.
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._requests = torch.zeros(tokens, dtype=torch.int32, device=device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """Sparse attention does the same work at any length, in torch too."""
        return cls._cudagraph_support

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        batch = super().build(common_prefix_len, common_attn_metadata, fast_build)
        batch.requests = self._requests[: batch.num_actual_tokens]
        batch.requests.copy_(owners(batch.query_start_loc, batch.num_actual_tokens))
        return batch
