"""AITER's matrix products, norms, quantizers and rotations."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vrepro_backends.emulation.aiter_types import FP4, FP8

from .rows import ROWS, in_place, like, row

_MX_GROUP = 32

in_place(
    "hipb_create_extension dynamic_per_tensor_quant static_per_tensor_quant dynamic_per_token_scaled_quant"
)
in_place("rmsnorm2d_fwd_with_add", takes="gemma_norm")
in_place("rope_cached_thd_positions_offsets_2c_fwd_inplace")


@row("tuned_gemm", "gemm_a16w16", "gemm_a16w32")
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, otype: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    return like(x, *x.shape[:-1], len(weight), dtype=otype or kwargs.get("dtype"))


ROWS["tgemm"] = SimpleNamespace(mm=ROWS["tuned_gemm"])


@row(
    "batched_gemm_a16wfp4",
    "batched_gemm_bf16",
    "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant",
)
def batched(x: Tensor, weight: Tensor, *args: Any, transpose_bm: bool = False, **kwargs: Any) -> Tensor:
    out = kwargs.get("y", kwargs.get("YQ"))
    leading = x.shape[1::-1] if transpose_bm else x.shape[:2]
    return like(x, *leading, weight.shape[1]) if out is None else out


@row("rms_norm", "fused_sigmoid_mul", "top_k_renorm_probs")
def like_input(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return like(x)


@row()
def rope_cached_thd_positions_2c_fwd(
    query: Tensor, key: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    return like(query), like(key)


def _mx_scales(x: Tensor) -> Tensor:
    return like(x, *x.shape[:-1], -(-x.shape[-1] // _MX_GROUP), dtype=torch.uint8)


@row()
def dynamic_mxfp4_quant(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return like(x, *x.shape[:-1], x.shape[-1] // 2, dtype=torch.uint8), _mx_scales(x)


@row()
def dynamic_mxfp8_quant(
    x: Tensor, *args: Any, quant_dtype: torch.dtype = FP8, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    return like(x, dtype=quant_dtype), _mx_scales(x)


@row("per_1x32_f4_quant_hip", "per_1x32_mx_quant_hip")
def per_1x32_quant(
    x: Tensor, *args: Any, quant_dtype: torch.dtype = FP4, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    values = dynamic_mxfp4_quant(x)[0].view(FP4) if quant_dtype == FP4 else like(x, dtype=quant_dtype)
    return values, _mx_scales(x).view(torch.float8_e8m0fnu)


@row()
def inverse_rope_group_quant(
    heads: Tensor, *args: Any, num_groups: int, quant_group_size: int
) -> tuple[Tensor, Tensor]:
    values = like(heads, len(heads), num_groups, heads.shape[1] * heads.shape[2] // num_groups, dtype=FP8)
    return values, like(heads, *values.shape[:2], values.shape[2] // quant_group_size, dtype=torch.uint8)


@row("batched_gemm_a8w8_mxscale", "batched_gemm_a8w8_mxscale_bpreshuffle")
def grouped(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor, dtype: torch.dtype) -> Tensor:
    return like(x, *x.shape[:2], weight.shape[1], dtype=dtype)


@row("top_k_top_p_sampling_from_probs", "top_p_sampling_from_probs")
def sampled(probabilities: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return like(probabilities, len(probabilities), dtype=torch.int32)
