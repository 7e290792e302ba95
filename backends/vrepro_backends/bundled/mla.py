"""Plain MLA. Prefill and decode both attend in the latent space, straight from the cache."""

from typing import Any, TypeAlias

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import MLAAttentionImpl

from vrepro_backends.bundled.backend import BundledBackend, scale_of, typed, write_kv
from vrepro_backends.bundled.batch import Batch
from vrepro_backends.bundled.dispatch import kernel

# vLLM hands over the latent and the rotary part of a query apart, unless it has packed them as fp8.
Query: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def joined(q: Query, rows: slice = slice(None)) -> torch.Tensor:
    if isinstance(q, torch.Tensor):
        return q[rows]
    return torch.cat([part[rows] for part in q], dim=-1) if q[1].shape[-1] else q[0][rows]


class MLABackend(BundledBackend):
    op = "mla"

    @staticmethod
    def get_name() -> str:
        return "VREPRO_MLA"

    @staticmethod
    def get_impl_cls() -> type["MLAImpl"]:
        return MLAImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True


class MLAImpl(MLAAttentionImpl):
    supports_pcp = False
    supports_dense_mha_prefill = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        **_: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.kv_cache_dtype, self.kv_lora_rank = kv_cache_dtype, kv_lora_rank
        self._dtype = get_current_vllm_config().model_config.dtype

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():  # there is none yet while vLLM measures memory
            rows = kv_c_normed[:, None], k_pe.flatten(1)[:, None]
            caches = typed(kv_cache)[:, :, None].tensor_split([kv_c_normed.shape[1]], dim=-1)
            write_kv(*rows, *caches, slot_mapping.flatten(), k_scale, k_scale)

    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Batch, layer: Any
    ) -> tuple[torch.Tensor, None]:
        query, cache, batch = joined(q), typed(kv_c_and_k_pe_cache), attn_metadata
        settings = (self.scale, self.kv_lora_rank, scale_of(cache, layer._k_scale_float))
        sequences = (batch.block_table, batch.query_start_loc, batch.seq_lens)
        attend = kernel(MLABackend.op, "attention.paged_mla")
        return attend(query, cache, *sequences, *settings, decode_tokens=batch.decode_tokens), None
