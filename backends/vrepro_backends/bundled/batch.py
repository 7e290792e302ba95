"""What our attention backends know about one step's batch."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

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
    requests: torch.Tensor  # [tokens]: whose each token is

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

    def positions(self) -> torch.Tensor:
        """Each token's place in its sequence; -1 for one that only pads the batch."""
        tokens = torch.arange(self.num_actual_tokens, device=self.requests.device)
        from_end = self.query_start_loc[self.requests + 1] - tokens
        return (self.seq_lens[self.requests] - from_end).masked_fill_(from_end <= 0, -1)


class BatchBuilder(AttentionMetadataBuilder):
    """For ops whose work depends on the longest sequence: vLLM runs them between piecewise graphs."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # A captured graph reads this at a fixed address.
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._requests = torch.zeros(tokens, dtype=torch.int32, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        common = common_attn_metadata
        requests = self._requests[: common.num_actual_tokens]
        requests.copy_(owners(common.query_start_loc, len(requests)))
        return Batch(
            num_actual_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            max_seq_len=common.max_seq_len,
            query_start_loc=common.query_start_loc,
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
            requests=requests,
        )


class SparseBatchBuilder(BatchBuilder):
    """Sparse attention does the same work at any length, so decode steps can be captured whole."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        # The indexer has a paged path for the decodes, speculative ones too, at the front of a batch.
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
