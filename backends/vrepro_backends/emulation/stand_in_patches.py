"""Patches for the two ways of running that compute values with `stand_ins`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from vrepro_backends.patching import PatchSet

from . import flash_attn

_SMALLEST_KERNEL_TOP_K = 512
_MHC = "vllm.model_executor.layers.mhc"

IN_EVERY_PROCESS = PatchSet()
IN_MODELS = PatchSet()


def _with_flash_attn() -> contextlib.AbstractContextManager[None]:
    from .stand_ins.aiter_attention import flash_attn_varlen_func

    return flash_attn.importable(flash_attn_varlen_func)


for _module in flash_attn.IMPORTERS:
    IN_EVERY_PROCESS.during_import(_module, _with_flash_attn, flash_attn.REASON)


@IN_EVERY_PROCESS.after_import("vllm._custom_ops", "torch.ops._C", "the build's compiled ops are for a GPU.")
def register_compiled_ops(_: object) -> None:
    from .stand_ins import cache_ops, compiled, library, moe_ops  # noqa: F401 - they declare their ops

    library.register()


IN_MODELS.replace(
    _MHC,
    "HAS_TILELANG_MHC",
    "TileLang would compile for the described GPU, and vLLM has these kernels in torch too.",
    optional=True,
)(False)
IN_MODELS.replace(
    _MHC, "HAS_AITER_MHC", "AITER's hyper-connection kernels have no stand-in, and vLLM has its own."
)(False)


@IN_MODELS.wrap(
    "vllm.model_executor.layers.indexer_topk",
    "SparseIndexerTopk.resolve_backend",
    "it refuses a miniature's small top-k, for which AITER has no kernel.",
)
def for_any_top_k(resolve: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(resolve)
    def resolve_any(selector: Any, logits: torch.Tensor, top_k: int, *args: Any) -> str:
        return resolve(selector, logits, max(top_k, _SMALLEST_KERNEL_TOP_K), *args)

    return resolve_any
