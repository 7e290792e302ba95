"""The entry point that vLLM calls in each of its processes, and every place where we step in.

vLLM logs and ignores a plugin that fails to import, so this file imports next to nothing. The rest
loads when a model is built, which also spares the processes that build none.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from vrepro_backends import late_compiles
from vrepro_backends.events import untestable
from vrepro_backends.patching import Patch

Function = Callable[..., Any]

# A module that a build lacks is never imported, so one set serves every version.
PATCHES = [late_compiles.PATCH]


def _after_import(module: str, what: str, reason: str) -> Callable[[Function], Function]:
    def add(action: Function) -> Function:
        def step_in(imported: ModuleType) -> None:
            try:
                action(imported)
            except (AttributeError, ImportError) as error:
                raise untestable(
                    f"The bundled backend does not fit {module} in this vLLM ({error}). "
                    "Use --backend upstream, or a build from 0.30.0 on."
                ) from error

        PATCHES.append(Patch(module, "", step_in, reason, adds=what))
        return action

    return add


def _around(module: str, name: str, reason: str) -> Callable[[Function], Function]:
    """Send calls of `Class.method` to the function, with the original as the first argument."""
    owner_name, method = name.split(".")

    def add(around: Function) -> Function:
        @_after_import(module, name, reason)
        def wrap(imported: ModuleType) -> None:
            # vLLM resolves its platform lazily, and not every release names it in that module.
            is_platform = owner_name == "current_platform"
            owner = getattr(import_module("vllm.platforms") if is_platform else imported, owner_name)
            original = getattr(owner, method)
            setattr(
                owner,
                method,
                functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)),
            )

        return around

    return add


@_around(
    "vllm.v1.attention.selector", "current_platform.get_attn_backend_cls", "we serve every layer that we can."
)
def _choose_backend(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    from vrepro_backends.bundled import selection

    return selection.choose_backend(original, *args, **kwargs)


@_around(
    "vllm.model_executor.layers.attention.mla_attention",
    "MLAAttention.__init__",
    "some models name their backend.",
)
def _build_mla_layer(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    from vrepro_backends.bundled import selection

    selection.build_mla_layer(original, *args, **kwargs)


@_around(
    "vllm.model_executor.layers.fused_moe.runner.moe_runner",
    "MoERunner.__init__",
    "the layer gets our router.",
)
def _build_moe_layer(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    from vrepro_backends.bundled import moe

    original(layer, *args, **kwargs)
    moe.take_over(layer)


@_around(
    "vllm.v1.spec_decode.llm_base_proposer",
    "SpecDecodeBaseProposer.__init__",
    "up to 0.33, ROCm drafts with listed backends only.",
)
def _build_drafter(original: Callable[..., None], drafter: Any, *args: Any, **kwargs: Any) -> None:
    from vrepro_backends.bundled.batch import Batch

    original(drafter, *args, **kwargs)
    if getattr(drafter, "allowed_attn_types", None):
        drafter.allowed_attn_types += (Batch,)


@_after_import("vllm.model_executor.layers.sparse_attn_indexer", "SparseAttnIndexer", "we score and select.")
def _take_indexer(module: ModuleType) -> None:
    from vrepro_backends.bundled.indexer import Indexer

    Indexer.replace(module.SparseAttnIndexer)


@_after_import(
    "vllm.model_executor.layers.sparse_attn_indexer_kpool", "SparseAttnIndexerKpool", "we score and select."
)  # 0.30
@_after_import("vllm.models.glm5next.amd.sparse_indexer", "SparseAttnIndexerKpool", "we score and select.")
def _take_pooled_indexer(module: ModuleType) -> None:
    from vrepro_backends.bundled.pooled_indexer import PooledIndexer

    PooledIndexer.replace(module.SparseAttnIndexerKpool)


@_after_import(
    "vllm.config.compilation",
    "CompilationConfig._attention_ops",
    "our indexer depends on the batch, and must stay out of piecewise graphs.",
)
def _split_graphs_at_indexer(module: ModuleType) -> None:
    module.CompilationConfig._attention_ops.append("vllm::vrepro_indexer")


def register() -> None:
    for patch in PATCHES:
        patch.install()
