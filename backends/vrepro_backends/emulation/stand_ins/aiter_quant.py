"""AITER's quantizers and norms, alone and fused."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vrepro_backends.ops.experts import swiglu
from vrepro_backends.ops.paging import to_fp8
from vrepro_backends.ops.quantization import quantize_fp8, quantize_mxfp4

from ..aiter_types import FP4, QuantType
from . import FP8, require, stand_in
from .aiter_shuffle import shuffle_scale


def _in_groups(x: Tensor, group_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    require(dtype.is_floating_point, "activations in int8")
    values, scales = quantize_fp8(x.reshape(-1, x.shape[-1]), (1, group_size), dtype)
    return values.view(x.shape), scales.view(*x.shape[:-1], scales.shape[-1])


@stand_in()
def static_per_tensor_quant(out: Tensor, x: Tensor, scale: Tensor) -> None:
    require(out.is_floating_point(), "activations in int8")
    out[: len(x)] = to_fp8(x, scale, out.dtype)


@stand_in()
def dynamic_per_tensor_quant(out: Tensor, x: Tensor, scale: Tensor) -> None:
    scale.copy_(x.abs().amax().float().clamp(min=1e-10) / torch.finfo(FP8).max)
    static_per_tensor_quant(out, x, scale)


@stand_in("num_rows_factor")
def dynamic_per_token_scaled_quant(out: Tensor, x: Tensor, scales: Tensor) -> None:
    out[: len(x)], scales[: len(x)] = _in_groups(x, x.shape[-1], out.dtype)


@stand_in()
def per_group_quant(
    x: Tensor, *, quant_dtype: torch.dtype, group_size: int, transpose_scale: bool = False
) -> tuple[Tensor, Tensor]:
    """Transposed scales keep their shape and strides: only their order in memory changes."""
    values, scales = _in_groups(x, group_size, quant_dtype)
    return values, scales.T.reshape(scales.shape) if transpose_scale else scales


def get_hip_quant(kind: int) -> Callable[..., tuple[Tensor, Tensor]]:
    require(kind == QuantType.per_1x128, f"AITER's quantizer {QuantType(kind).name}")
    return functools.partial(per_group_quant, group_size=128)


@stand_in()
def dynamic_mxfp4_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize_mxfp4(x)


@stand_in()
def per_1x32_f4_quant_hip(x: Tensor, *, shuffle: bool = False) -> tuple[Tensor, Tensor]:
    values, scales = quantize_mxfp4(x)
    return values.view(FP4), (shuffle_scale(scales) if shuffle else scales).view(torch.float8_e8m0fnu)


def _normed(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), epsilon)


@stand_in()
def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _normed(x, weight, epsilon).to(x.dtype)


@stand_in()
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


@stand_in()
def rmsnorm2d_fwd_with_dynamicquant(
    out: Tensor, x: Tensor, scales: Tensor, weight: Tensor, epsilon: float
) -> None:
    dynamic_per_token_scaled_quant(out, _normed(x, weight, epsilon), scales)


@stand_in()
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


@stand_in()
def fused_rms_fp8_group_quant(
    x: Tensor,
    weight: Tensor,
    epsilon: float,
    *second: Any,
    group_size: int = 128,
    dtype_quant: torch.dtype = FP8,
    res1: Tensor | None = None,
) -> tuple[Any, ...]:
    normed, other, residual = _norms(x, weight, epsilon, second, res1)
    return _in_groups(normed, group_size, dtype_quant), None, other, residual


@stand_in()
def fused_rms_fp8_per_tensor_static_quant(
    x: Tensor,
    weight: Tensor,
    epsilon: float,
    scale: Tensor,
    *second: Any,
    dtype_quant: torch.dtype = FP8,
    res1: Tensor | None = None,
) -> tuple[Any, ...]:
    normed, other, residual = _norms(x, weight, epsilon, second, res1)
    return to_fp8(normed, scale, dtype_quant), None, other, residual


@stand_in()
def act_mul_and_fp8_group_quant(
    x: Tensor, activation: str, group_size: int, dtype_quant: torch.dtype = FP8
) -> tuple[Tensor, Tensor]:
    require(activation == "silu", f"act_mul_and_fp8_group_quant with {activation}")
    return _in_groups(swiglu(*x.float().chunk(2, dim=-1)), group_size, dtype_quant)


@stand_in()
def fused_add_rmsnorm_pad(
    x: Tensor, weight: Tensor, epsilon: float, res: Tensor | None = None, x_pad_to_multiple: int = 0
) -> Tensor | tuple[Tensor, Tensor]:
    normed, _, residual = _norms(x, weight, epsilon, (), res)
    padded = F.pad(normed, (0, -x.shape[-1] % (x_pad_to_multiple or 1))).to(x.dtype)
    return padded if res is None else (padded, residual)


@stand_in()
def _fused_qk_rmsnorm(
    *, q: Tensor, q_weight: Tensor, q_eps: float, k: Tensor, k_weight: Tensor, k_eps: float
) -> tuple[Tensor, Tensor]:
    return rms_norm(q, q_weight, q_eps), rms_norm(k, k_weight, k_eps)
