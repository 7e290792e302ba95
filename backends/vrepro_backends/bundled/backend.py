"""What our three attention backends share: the caches and block sizes that they accept."""

from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from vrepro_backends.bundled.batch import BatchBuilder
from vrepro_backends.bundled.dispatch import kernel
from vrepro_backends.ops.index_cache import TILE

CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]


class BundledBackend(AttentionBackend):
    op: ClassVar[str]  # its name in results
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = CACHE_DTYPES

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(TILE)]

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @classmethod
    def supports_pcp(cls) -> bool:
        return False

    @classmethod
    def require_block_size(cls, block_size: int | None) -> None:
        """Refuse a block size that we cannot serve. None leaves the choice to vLLM."""
        if not cls.supports_block_size(block_size):
            raise ValueError(
                f"The bundled backend is not valid for this configuration: block_size {block_size} is "
                f"not supported. Give --block-size a multiple of {TILE}, or leave it out."
            )


def typed(cache: torch.Tensor) -> torch.Tensor:
    """vLLM allocates an fp8 cache as bytes."""
    return cache.view(current_platform.fp8_dtype()) if cache.dtype == torch.uint8 else cache


def scale_of(values: torch.Tensor, scale: float) -> float:
    """A layer has scales whatever its dtypes, but only fp8 values are stored scaled."""
    return scale if values.element_size() == 1 else 1.0


write_kv = kernel("cache_write", "paging.write_kv")
