"""Sparse MLA: each query attends to the positions that the indexer left in the top-k buffer."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config

from vrepro_backends.bundled.backend import scale_of, typed
from vrepro_backends.bundled.batch import Batch, SparseBatchBuilder
from vrepro_backends.bundled.dispatch import kernel
from vrepro_backends.bundled.mla import MLABackend, MLAImpl, Query, joined
from vrepro_backends.ops.paging import slots_of
from vrepro_backends.ops.tiling import spans

_QUERIES_AT_ONCE = 2048  # bounds the joined queries and their slots, whatever the chunk size


class SparseMLABackend(MLABackend):
    op = "sparse_mla"

    @staticmethod
    def get_name() -> str:
        return "VREPRO_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type["SparseMLAImpl"]:
        return SparseMLAImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBatchBuilder]:
        return SparseBatchBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class SparseMLAImpl(MLAImpl):
    is_sparse = True

    def __init__(self, *, topk_indices_buffer: torch.Tensor, indexer: Any = None, **kwargs: Any):
        super().__init__(**kwargs)
        # A layer without an indexer reuses an earlier layer's choice. The name is vLLM's: a draft model
        # is pointed at its target's buffer through it.
        self.topk_indices_buffer = indexer.topk_indices_buffer if indexer else topk_indices_buffer
        config = get_current_vllm_config().model_config.hf_text_config
        # The buffer is padded. A pooled indexer adds the tokens of the unfinished pool to its top k.
        self._width = config.index_topk + (getattr(config, "index_kpool", None) or 1) - 1

    def record_logical_topk_ready(self) -> None:
        """vLLM calls this after every indexer run, yet no base class declares it.

        It lets a backend start work on another stream. We read the buffer on the one that wrote it.
        """

    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Batch, layer: Any
    ) -> tuple[torch.Tensor, None]:
        cache, batch = typed(kv_c_and_k_pe_cache), attn_metadata
        assert batch.requests is not None
        first = q if isinstance(q, torch.Tensor) else q[0]
        out = torch.empty(*first.shape[:2], self.kv_lora_rank, dtype=self._dtype, device=first.device)
        scale = self.scale * scale_of(first, layer._q_scale_float)
        kv_scale = scale_of(cache, layer._k_scale_float)
        attend = kernel(SparseMLABackend.op, "sparse_mla.sparse_mla")
        for rows in spans(len(out), _QUERIES_AT_ONCE):
            positions = self.topk_indices_buffer[rows, : self._width]
            slots = slots_of(positions, batch.block_table, batch.requests[rows], cache.shape[1])
            attend(joined(q, rows), cache, slots, scale, self.kv_lora_rank, kv_scale, out[rows])
        return out, None
