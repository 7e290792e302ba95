"""AITER's quantizers and norms, alone and fused."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vrepro_backends.ops.experts import swiglu
from vrepro_backends.ops.paging import to_fp8
from vrepro_backends.ops.quantization import MX_GROUP, quantize_fp8, quantize_mxfp4

from ..rows import like, require
from . import checks
from .shuffle import shuffle_scale
from .table import AITER, E8M0, FP4, FP8, QuantType


def _in_groups(x: Tensor, group_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    require(dtype.is_floating_point, "activations in int8")
    values, scales = quantize_fp8(x.reshape(-1, x.shape[-1]), (1, group_size), dtype)
    return values.view(x.shape), scales.view(*x.shape[:-1], scales.shape[-1])


def _group_shapes(x: Tensor, group_size: int, quant_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = like(x, *x.shape[:-1], -(-x.shape[-1] // group_size), dtype=torch.float32)
    return like(x, dtype=quant_dtype), scales


def _mx_scales(x: Tensor) -> Tensor:
    return like(x, *x.shape[:-1], -(-x.shape[-1] // MX_GROUP), dtype=torch.uint8)


def mxfp4_of(x: Tensor) -> tuple[Tensor, Tensor]:
    return like(x, *x.shape[:-1], x.shape[-1] // 2, dtype=torch.uint8), _mx_scales(x)


@AITER.computes("aiter.ops.quant")
def static_per_tensor_quant(out: Tensor, x: Tensor, scale: Tensor) -> None:
    require(out.is_floating_point(), "activations in int8")
    out[: len(x)] = to_fp8(x, scale, out.dtype)


@AITER.computes("aiter.ops.quant")
def dynamic_per_tensor_quant(out: Tensor, x: Tensor, scale: Tensor) -> None:
    # A GPU's maximum passes over NaN, which a padded row may hold.
    scale.copy_(x.abs().nan_to_num(0).amax().float().clamp(min=1e-10) / torch.finfo(FP8).max)
    static_per_tensor_quant(out, x, scale)


@AITER.computes("aiter.ops.quant", hints="num_rows_factor")
def dynamic_per_token_scaled_quant(out: Tensor, x: Tensor, scales: Tensor) -> None:
    out[: len(x)], scales[: len(x)] = _in_groups(x, x.shape[-1], out.dtype)


@AITER.computes("aiter.ops.quant", "per_group_quant_hip", check=checks.quantized_groups, shape=_group_shapes)
def per_group_quant(
    x: Tensor, *, quant_dtype: torch.dtype, group_size: int = 128, transpose_scale: bool = False
) -> tuple[Tensor, Tensor]:
    """Transposed scales keep their shape and strides: only their order in memory changes."""
    values, scales = _in_groups(x, group_size, quant_dtype)
    return values, scales.T.contiguous().view(scales.shape) if transpose_scale else scales


@AITER.computes("aiter.ops.quant", shape=lambda x, quant_dtype: _group_shapes(x, x.shape[-1], quant_dtype))
def per_token_quant_hip(x: Tensor, *, quant_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _in_groups(x, x.shape[-1], quant_dtype)


def _tensor_shapes(x: Tensor, scale: Tensor | None, quant_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return like(x, dtype=quant_dtype), like(x, 1, dtype=torch.float32) if scale is None else scale.view(1)


@AITER.computes("aiter.ops.quant", shape=_tensor_shapes)
def per_tensor_quant_hip(x: Tensor, scale: Tensor | None = None, *, quant_dtype: torch.dtype) -> Any:
    out, used = _tensor_shapes(x, scale, quant_dtype)
    (dynamic_per_tensor_quant if scale is None else static_per_tensor_quant)(out, x, used)
    return out, used


@AITER.computes("aiter.ops.triton.quant", shape=mxfp4_of)
def dynamic_mxfp4_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize_mxfp4(x)


def _mx_shapes(x: Tensor, shuffle: bool, quant_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values, scales = mxfp4_of(x)
    values = values.view(FP4) if quant_dtype == FP4 else like(x, dtype=quant_dtype)
    return values, (shuffle_scale(scales) if shuffle else scales).view(E8M0)


@AITER.computes(
    "aiter aiter.ops.quant",
    "per_1x32_f4_quant_hip per_1x32_mx_quant_hip",
    check=checks.mx_groups,
    shape=_mx_shapes,
)
def per_1x32_f4_quant_hip(
    x: Tensor, *, shuffle: bool = False, quant_dtype: torch.dtype = FP4
) -> tuple[Tensor, Tensor]:
    require(quant_dtype == FP4, "AITER's quantizer to MXFP8")
    values, scales = quantize_mxfp4(x)
    return values.view(FP4), (shuffle_scale(scales) if shuffle else scales).view(E8M0)


def get_hip_quant(kind: int) -> Callable[..., tuple[Tensor, Tensor]]:
    quantizers: dict[int, Any] = {
        QuantType.per_Tensor: per_tensor_quant_hip,
        QuantType.per_Token: per_token_quant_hip,
        QuantType.per_1x32: per_1x32_f4_quant_hip,
        QuantType.per_1x128: per_group_quant,
    }
    require(kind in quantizers, f"AITER's quantizer {QuantType(kind).name}")
    return quantizers[kind]


AITER.constant("get_hip_quant", get_hip_quant, "aiter")


def silu_and_mul(gate_up: Tensor, limit: float | None = None) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return swiglu(gate, up, limit)


def situ(gate: Tensor, up: Tensor, beta: float, linear_beta: float) -> Tensor:
    """Kimi-K3's activation, which bounds both inputs softly."""
    bounded = linear_beta * (up / linear_beta).tanh() if linear_beta > 0 else up
    return beta * (gate / beta).tanh() * gate.sigmoid() * bounded


def _normed(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), epsilon)


@AITER.computes("aiter", shape=lambda x: like(x))
def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _normed(x, weight, epsilon).to(x.dtype)


@AITER.computes("aiter")
def rmsnorm2d_fwd_with_add(
    out: Tensor,
    x: Tensor,
    residual: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    epsilon: float,
    gemma_norm: bool = False,
) -> None:
    total = x.float() + residual
    residual_out.copy_(total)
    out.copy_(_normed(total, weight.float() + gemma_norm, epsilon))


@AITER.computes("aiter")
def rmsnorm2d_fwd_with_dynamicquant(
    out: Tensor, x: Tensor, scales: Tensor, weight: Tensor, epsilon: float
) -> None:
    dynamic_per_token_scaled_quant(out, _normed(x, weight, epsilon), scales)


@AITER.computes("aiter")
def rmsnorm2d_fwd_with_add_dynamicquant(
    out: Tensor,
    x: Tensor,
    residual: Tensor,
    residual_out: Tensor,
    scales: Tensor,
    weight: Tensor,
    epsilon: float,
) -> None:
    residual_out.copy_(total := x.float() + residual)
    rmsnorm2d_fwd_with_dynamicquant(out, total, scales, weight, epsilon)


def _norms(
    x: Tensor, weight: Tensor, epsilon: float, second: tuple[Any, ...], residual: Tensor | None
) -> Any:
    """What the two fused norms share: the first norm in fp32, the second, and the new residual."""
    total = x if residual is None else x.float() + residual
    other = rms_norm(*second) if second and second[0] is not None else None
    return _normed(total, weight, epsilon), other, None if residual is None else total.to(x.dtype)


def _norm_shapes(x: Tensor, dtype_quant: torch.dtype, inp2: Any, res1: Any, group_size: int = 0) -> Any:
    first = _group_shapes(x, group_size, dtype_quant) if group_size else like(x, dtype=dtype_quant)
    return first, None, *(None if one is None else like(one) for one in (inp2, res1))


@AITER.computes("aiter.ops.triton.fused_fp8_quant", shape=_norm_shapes)
def fused_rms_fp8_group_quant(
    x: Tensor,
    weight: Tensor,
    epsilon: float,
    inp2: Tensor | None = None,
    *second: Any,
    group_size: int = 128,
    dtype_quant: torch.dtype = FP8,
    res1: Tensor | None = None,
) -> tuple[Any, ...]:
    normed, other, residual = _norms(x, weight, epsilon, (inp2, *second), res1)
    return _in_groups(normed, group_size, dtype_quant), None, other, residual


@AITER.computes("aiter.ops.triton.fused_fp8_quant", shape=_norm_shapes)
def fused_rms_fp8_per_tensor_static_quant(
    x: Tensor,
    weight: Tensor,
    epsilon: float,
    scale: Tensor,
    inp2: Tensor | None = None,
    *second: Any,
    dtype_quant: torch.dtype = FP8,
    res1: Tensor | None = None,
) -> tuple[Any, ...]:
    normed, other, residual = _norms(x, weight, epsilon, (inp2, *second), res1)
    return to_fp8(normed, scale, dtype_quant), None, other, residual


@AITER.computes(
    "aiter.ops.triton.activation",
    shape=lambda x, group_size, dtype_quant: _group_shapes(
        x[..., : x.shape[-1] // 2], group_size, dtype_quant
    ),
)
def act_mul_and_fp8_group_quant(
    x: Tensor, activation: str, group_size: int, dtype_quant: torch.dtype = FP8
) -> tuple[Tensor, Tensor]:
    require(activation == "silu", f"act_mul_and_fp8_group_quant with {activation}")
    return _in_groups(silu_and_mul(x.float()), group_size, dtype_quant)


def _padded_shapes(x: Tensor, res: Tensor | None, x_pad_to_multiple: int) -> Any:
    padded = like(x, *x.shape[:-1], x.shape[-1] + -x.shape[-1] % (x_pad_to_multiple or 1))
    return padded if res is None else (padded, like(res))


@AITER.computes("aiter.ops.triton.fused_add_rmsnorm_pad", shape=_padded_shapes)
def fused_add_rmsnorm_pad(
    x: Tensor, weight: Tensor, epsilon: float, res: Tensor | None = None, x_pad_to_multiple: int = 0
) -> Tensor | tuple[Tensor, Tensor]:
    normed, _, residual = _norms(x, weight, epsilon, (), res)
    padded = F.pad(normed, (0, -x.shape[-1] % (x_pad_to_multiple or 1))).to(x.dtype)
    return padded if res is None else (padded, residual)


@AITER.computes("aiter.ops.fused_qk_norm_rope_cache_quant", shape=lambda q, k: (like(q), like(k)))
def _fused_qk_rmsnorm(
    *, q: Tensor, q_weight: Tensor, q_eps: float, k: Tensor, k_weight: Tensor, k_eps: float
) -> tuple[Tensor, Tensor]:
    return rms_norm(q, q_weight, q_eps), rms_norm(k, k_weight, k_eps)


@AITER.computes("aiter.ops.fused_qk_rmsnorm_group_quant")
def fused_qk_rmsnorm_group_quant(
    *,
    q_out_quantized: Tensor,
    q_out_scale: Tensor,
    q: Tensor,
    q_weight: Tensor,
    q_epsilon: float,
    k_out: Tensor,
    k: Tensor,
    k_weight: Tensor,
    k_epsilon: float,
    group_size: int = 128,
    transpose_scale: bool = False,
) -> None:
    require(q_out_scale.dtype == torch.float32, "fused_qk_rmsnorm_group_quant with scales in E8M0")
    values, scales = _in_groups(_normed(q, q_weight, q_epsilon), group_size, q_out_quantized.dtype)
    q_out_quantized.copy_(values)
    (q_out_scale.as_strided(scales.shape, (1, len(q))) if transpose_scale else q_out_scale).copy_(scales)
    k_out.copy_(_normed(k, k_weight, k_epsilon))


@AITER.computes("aiter.ops.triton.fusions.fused_sigmoid_mul", shape=lambda x: like(x))
def fused_sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    return (x * gate.float().sigmoid()).to(x.dtype)


AITER.in_place("rope_cached_thd_positions_offsets_2c_fwd_inplace")
AITER.shapes("rope_cached_thd_positions_2c_fwd")(lambda query, key, *args, **kwargs: (like(query), like(key)))
AITER.shapes("top_k_renorm_probs", "torch.ops.aiter")(lambda x, *args, **kwargs: like(x))


@AITER.shapes("top_k_top_p_sampling_from_probs top_p_sampling_from_probs", "torch.ops.aiter")
def sampled(probabilities: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return like(probabilities, len(probabilities), dtype=torch.int32)


@AITER.shapes()
def dynamic_mxfp8_quant(
    x: Tensor, *args: Any, quant_dtype: torch.dtype = FP8, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    return like(x, dtype=quant_dtype), _mx_scales(x)


@AITER.shapes()
def inverse_rope_group_quant(
    heads: Tensor, *args: Any, num_groups: int, quant_group_size: int
) -> tuple[Tensor, Tensor]:
    values = like(heads, len(heads), num_groups, heads.shape[1] * heads.shape[2] // num_groups, dtype=FP8)
    return values, like(heads, *values.shape[:2], values.shape[2] // quant_group_size, dtype=torch.uint8)
