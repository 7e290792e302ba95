"""Lays the stand-ins out as AITER's modules. Any other name fails to import, as with an older AITER."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ..aiter_types import DTYPES, ActivationType, GateMode, QuantType
from . import aiter_attention as attention
from . import aiter_gemm as gemm
from . import aiter_indexer as indexer
from . import aiter_moe as moe
from . import aiter_quant as quant
from . import aiter_shuffle as shuffle
from . import require


def _gluon_decode(*args: Any, **kwargs: Any) -> None:
    """0.29 and 0.30 import it with their ROCM_AITER_FA backend, whether or not they call it."""
    require(False, "AITER's Gluon paged attention")


def _named(*members: Any) -> dict[str, Any]:
    return {member.__name__: member for member in members}


_PAGED_LOGITS = _named(indexer.deepgemm_fp8_paged_mqa_logits, indexer.deepgemm_fp8_paged_mqa_logits_stage1)
_FP8_BATCHED = gemm.batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant

MODULES = {
    "aiter": _named(
        attention.flash_attn_varlen_func,
        attention.get_mla_metadata_info_v1,
        attention.get_mla_metadata_v1,
        ActivationType,
        QuantType,
        gemm.gemm_a4w4,
        gemm.gemm_a8w8_blockscale,
        gemm.gemm_a8w8_blockscale_bpreshuffle,
        gemm.gemm_a8w8_bpreshuffle,
        quant.get_hip_quant,
        quant.per_1x32_f4_quant_hip,
        quant.rms_norm,
        quant.rmsnorm2d_fwd_with_add,
        quant.rmsnorm2d_fwd_with_add_dynamicquant,
        quant.rmsnorm2d_fwd_with_dynamicquant,
        moe.biased_grouped_topk,
        moe.grouped_topk,
        moe.topk_softmax,
    )
    | {"gemm_a8w8_CK": gemm.gemm_a8w8},
    "aiter.dtypes": {**DTYPES, "d_dtypes": DTYPES},
    "aiter.fused_moe": _named(moe.fused_moe),
    "aiter.fused_moe_bf16_asm": _named(moe.asm_moe_tkw1),
    "aiter.mla": _named(attention.mla_decode_fwd),
    "aiter.mqa_logits": {"mqa_logits": indexer.fp8_mqa_logits},
    "aiter.ops.flydsl": {"flydsl_fp8_mqa_logits": indexer.fp8_mqa_logits},
    "aiter.ops.flydsl.moe_common": _named(GateMode),
    "aiter.ops.fused_qk_norm_rope_cache_quant": _named(quant._fused_qk_rmsnorm),
    "aiter.ops.quant": _named(
        quant.dynamic_per_tensor_quant, quant.dynamic_per_token_scaled_quant, quant.static_per_tensor_quant
    ),
    "aiter.ops.shuffle": _named(
        shuffle.shuffle_scale,
        shuffle.shuffle_scale_a16w4,
        shuffle.shuffle_weight,
        shuffle.shuffle_weight_a16w4,
    ),
    "aiter.ops.topk": _named(indexer.top_k_per_row_prefill, indexer.top_k_per_row_decode, moe.topk_gating),
    "aiter.ops.triton.attention.fp8_mqa_logits": _named(indexer.fp8_mqa_logits),
    "aiter.ops.triton.attention.pa_mqa_logits": _PAGED_LOGITS,
    "aiter.ops.triton.fp8_mqa_logits": _named(indexer.fp8_mqa_logits),  # as older releases name these two
    "aiter.ops.triton.gluon.pa_decode_gluon": dict.fromkeys(
        ("get_recommended_splits", "pa_decode_gluon"), _gluon_decode
    ),
    "aiter.ops.triton.pa_mqa_logits": _PAGED_LOGITS,
    "aiter.ops.triton.gather_kv_b_proj": _named(attention.gather_kv_b_proj),
    "aiter.ops.triton.activation": _named(quant.act_mul_and_fp8_group_quant),
    "aiter.ops.triton.batched_gemm_a16wfp4": _named(gemm.batched_gemm_a16wfp4),
    f"aiter.ops.triton.{_FP8_BATCHED.__name__}": _named(_FP8_BATCHED),
    "aiter.ops.triton.fused_add_rmsnorm_pad": _named(quant.fused_add_rmsnorm_pad),
    "aiter.ops.triton.fused_fp8_quant": _named(
        quant.fused_rms_fp8_group_quant, quant.fused_rms_fp8_per_tensor_static_quant
    ),
    "aiter.ops.triton.gemm.basic.gemm_a8w8": _named(gemm.gemm_a8w8),
    "aiter.ops.triton.gemm_a8w8_blockscale": _named(gemm.gemm_a8w8_blockscale),
    "aiter.ops.triton.gemm_afp4wfp4": _named(gemm.gemm_afp4wfp4, gemm.gemm_afp4wfp4_preshuffle),
    "aiter.ops.triton.quant": _named(quant.dynamic_mxfp4_quant),
    "aiter.ops.triton.unified_attention": _named(attention.unified_attention),
    "aiter.ops.triton.utils.gemm_config_utils": _named(gemm.get_gemm_config),
    "aiter.paged_mqa_logits": _named(indexer.paged_mqa_logits),
    "aiter.tuned_gemm": {"tgemm": SimpleNamespace(mm=gemm.mm)},
    "aiter.utility.fp4_utils": {"e8m0_shuffle": shuffle.shuffle_scale},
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
    torch.ops.aiter.paged_attention_v1 = attention.paged_attention_v1
