"""Dense attention: causal, with grouped heads, a sliding window, soft-capped logits and sinks."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vrepro_backends.bundled.backend import BundledBackend, scale_of, typed, write_kv
from vrepro_backends.bundled.batch import Batch
from vrepro_backends.bundled.dispatch import kernel


class DenseBackend(BundledBackend):
    op = "dense_attention"

    @staticmethod
    def get_name() -> str:
        return _NAME

    @staticmethod
    def get_impl_cls() -> type["DenseImpl"]:
        return DenseImpl

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True


# vLLM's dense layer looks its backend up in an enum, which takes new names from 0.32 on.
_NAME = "CUSTOM"
if hasattr(AttentionBackendEnum, "register"):
    _NAME = AttentionBackendEnum.register("VREPRO_DENSE", f"{__name__}.DenseBackend").name


class DenseImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **extras: Any,
    ) -> None:
        unknown = [name for name, value in {"ALiBi": alibi_slopes, **extras}.items() if value is not None]
        if unknown:
            raise ValueError(
                f"The bundled backend's dense attention has no {', '.join(unknown)}, which this model "
                "needs. Run it with --backend upstream."
            )
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self._window, self._soft_cap = sliding_window, logits_soft_cap
        self.sinks = sinks  # some models look for this name
        self._owns_cache = kv_sharing_target_layer_name is None

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        batch = attn_metadata
        if batch is None:  # vLLM is measuring memory
            return output.zero_()
        # The cache is [blocks, heads, block_size, key and value].
        rows = typed(kv_cache).transpose(1, 2)
        keys, values = rows[..., : self.head_size], rows[..., self.head_size :]
        if self._owns_cache:
            write_kv(key, value, keys, values, batch.slot_mapping, layer._k_scale, layer._v_scale)
        return kernel(DenseBackend.op, "attention.paged_attention")(
            query,
            keys,
            values,
            batch.block_table,
            batch.query_start_loc,
            batch.seq_lens,
            self.scale,
            window=self._window,
            soft_cap=self._soft_cap,
            sinks=self.sinks,
            k_scale=scale_of(keys, layer._k_scale_float),
            v_scale=scale_of(values, layer._v_scale_float),
            decode_tokens=batch.decode_tokens,
            out=output,
        )
