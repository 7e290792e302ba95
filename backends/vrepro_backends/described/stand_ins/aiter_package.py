"""Lays the stand-ins out as AITER's modules. Any other name fails to import, as with an older AITER."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from . import FP8, require, stand_in
from . import aiter_attention as attention
from . import aiter_indexer as indexer
from . import aiter_moe as moe

_DTYPES = {"fp8": FP8, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@stand_in()
def mm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.nn.functional.linear(x, weight, bias)


def _gluon_decode(*args: Any, **kwargs: Any) -> None:
    """0.29 and 0.30 import it with their ROCM_AITER_FA backend, whether or not they call it."""
    require(False, "AITER's Gluon paged attention")


def _named(*members: Any) -> dict[str, Any]:
    return {member.__name__: member for member in members}


_PAGED_LOGITS = _named(indexer.deepgemm_fp8_paged_mqa_logits, indexer.deepgemm_fp8_paged_mqa_logits_stage1)

MODULES = {
    "aiter": _named(
        attention.flash_attn_varlen_func,
        attention.get_mla_metadata_info_v1,
        attention.get_mla_metadata_v1,
        moe.ActivationType,
        moe.QuantType,
        moe.biased_grouped_topk,
        moe.grouped_topk,
        moe.topk_softmax,
    ),
    "aiter.dtypes": {**_DTYPES, "d_dtypes": _DTYPES},
    "aiter.fused_moe": _named(moe.fused_moe),
    "aiter.mla": _named(attention.mla_decode_fwd),
    "aiter.ops.flydsl": {"flydsl_fp8_mqa_logits": indexer.fp8_mqa_logits},
    "aiter.ops.flydsl.moe_common": _named(moe.GateMode),
    "aiter.ops.shuffle": _named(moe.shuffle_weight),
    "aiter.ops.topk": _named(indexer.top_k_per_row_prefill, indexer.top_k_per_row_decode),
    "aiter.ops.triton.attention.fp8_mqa_logits": _named(indexer.fp8_mqa_logits),
    "aiter.ops.triton.attention.pa_mqa_logits": _PAGED_LOGITS,
    "aiter.ops.triton.fp8_mqa_logits": _named(indexer.fp8_mqa_logits),  # as older releases name these two
    "aiter.ops.triton.gluon.pa_decode_gluon": dict.fromkeys(
        ("get_recommended_splits", "pa_decode_gluon"), _gluon_decode
    ),
    "aiter.ops.triton.pa_mqa_logits": _PAGED_LOGITS,
    "aiter.ops.triton.gather_kv_b_proj": _named(attention.gather_kv_b_proj),
    "aiter.tuned_gemm": {"tgemm": SimpleNamespace(mm=mm)},
}


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__spec__, module.__path__ = ModuleSpec(name, None, is_package=True), []
        parent, _, child = name.rpartition(".")
        setattr(_module(parent), child, module)
    return sys.modules[name]


def fill() -> None:
    for name, members in MODULES.items():
        vars(_module(name)).update(members)
