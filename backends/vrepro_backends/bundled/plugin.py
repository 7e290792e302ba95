"""The entry point that vLLM calls in each of its processes, and every place where we step in.

vLLM logs and ignores a plugin that fails to import, so this file imports next to nothing. The rest
loads when a model is built, which also spares the processes that build none.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vrepro_backends import late_compiles
from vrepro_backends.bundled.imports import when_imported
from vrepro_backends.events import untestable


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Send calls of `owner.name` to `around`, with the original as the first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _choose_backend(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    from vrepro_backends.bundled import selection

    return selection.choose_backend(original, *args, **kwargs)


def _build_mla_layer(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    from vrepro_backends.bundled import selection

    selection.build_mla_layer(original, *args, **kwargs)


def _build_moe_layer(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    from vrepro_backends.bundled import moe

    original(layer, *args, **kwargs)
    moe.take_over(layer)


def _build_drafter(original: Callable[..., None], drafter: Any, *args: Any, **kwargs: Any) -> None:
    from vrepro_backends.bundled.batch import Batch

    original(drafter, *args, **kwargs)
    if getattr(drafter, "allowed_attn_types", None):  # up to 0.33, ROCm drafts with listed backends only
        drafter.allowed_attn_types += (Batch,)


def _take_selection(_: ModuleType) -> None:
    from vllm.platforms import current_platform

    _wrap(current_platform, "get_attn_backend_cls", _choose_backend)


def _take_mla_layer(module: ModuleType) -> None:
    _wrap(module.MLAAttention, "__init__", _build_mla_layer)


def _take_moe_layer(module: ModuleType) -> None:
    _wrap(module.MoERunner, "__init__", _build_moe_layer)


def _allow_drafting(module: ModuleType) -> None:
    _wrap(module.SpecDecodeBaseProposer, "__init__", _build_drafter)


def _take_indexer(module: ModuleType) -> None:
    from vrepro_backends.bundled.indexer import Indexer

    Indexer.replace(module.SparseAttnIndexer)


def _take_pooled_indexer(module: ModuleType) -> None:
    from vrepro_backends.bundled.pooled_indexer import PooledIndexer

    PooledIndexer.replace(module.SparseAttnIndexerKpool)


def _split_graphs_at_indexer(module: ModuleType) -> None:
    # Like vLLM's own indexer, ours depends on the batch and must stay out of piecewise graphs.
    module.CompilationConfig._attention_ops.append("vllm::vrepro_indexer")


# A module that a build lacks is never imported, so one table serves every version.
_SEAMS: dict[str, Callable[[ModuleType], None]] = {
    "vllm.config.compilation": _split_graphs_at_indexer,
    "vllm.v1.worker.gpu_worker": late_compiles.watch,
    "vllm.v1.attention.selector": _take_selection,
    "vllm.model_executor.layers.attention.mla_attention": _take_mla_layer,
    "vllm.model_executor.layers.fused_moe.runner.moe_runner": _take_moe_layer,
    "vllm.v1.spec_decode.llm_base_proposer": _allow_drafting,
    "vllm.model_executor.layers.sparse_attn_indexer": _take_indexer,
    "vllm.model_executor.layers.sparse_attn_indexer_kpool": _take_pooled_indexer,  # 0.30
    "vllm.models.glm5next.amd.sparse_indexer": _take_pooled_indexer,
}


def _step_in(action: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        action(module)
    except (AttributeError, ImportError) as error:
        raise untestable(
            f"The bundled backend does not fit {module.__name__} in this vLLM ({error}). "
            "Use --backend upstream, or a build from 0.30.0 on."
        ) from error


@functools.cache
def register() -> None:
    for name, action in _SEAMS.items():
        when_imported(name, functools.partial(_step_in, action))
