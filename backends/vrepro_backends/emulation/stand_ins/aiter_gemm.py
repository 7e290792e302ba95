"""AITER's matrix products. Each widens its operands, and multiplies them in fp32."""

from typing import Any

import torch
from torch import Tensor

from vrepro_backends import events
from vrepro_backends.ops.quantization import dequantize, dequantize_mxfp4, rounded_to_fp8, rounded_to_mxfp4

from .. import steps
from ..refusals import refuse_unless
from ..tracing import is_tracing
from . import FP8, require, stand_in
from .aiter_shuffle import scales_as_read, weight_as_read

_BLOCK = 128
_BF16 = torch.bfloat16


def _product(
    x: Tensor, weight: Tensor, dtype: torch.dtype, bias: Any = None, out: Tensor | None = None
) -> Tensor:
    if steps.is_profiling and not is_tracing():
        return (
            torch.zeros(*x.shape[:-1], weight.shape[-2], dtype=dtype, device=x.device) if out is None else out
        )
    result = x @ weight.mT if bias is None else x @ weight.mT + bias
    return result.to(dtype) if out is None else out.copy_(result)


def get_gemm_config(*args: Any, **kwargs: Any) -> tuple[dict[str, Any], bool]:
    events.deviation(
        "No GEMM was taken to be tuned for its shape, so vLLM chose the kernels for untuned ones."
    )
    return {}, False


@stand_in()
def mm(x: Tensor, weight: Tensor, bias: Tensor | None = None, otype: torch.dtype | None = None) -> Tensor:
    if otype in (None, x.dtype):
        return torch.nn.functional.linear(x, weight, bias)
    return _product(x.float(), weight.float(), otype, bias)


@stand_in("backend")
def gemm_a8w8(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = _BF16,
) -> Tensor:
    """One scale for each row, or one for all."""
    rows = dequantize(x, x_scale.flatten()[: len(x)])
    return _product(rows, dequantize(w, w_scale.flatten()), dtype, bias)


@stand_in()
def gemm_a8w8_bpreshuffle(x: Tensor, w: Tensor, *rest: Any) -> Tensor:
    return gemm_a8w8(x, weight_as_read(w), *rest)


@stand_in()
def gemm_a8w8_blockscale(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = _BF16
) -> Tensor:
    refuse_unless(x.dtype == w.dtype == FP8, f"gemm_a8w8_blockscale with {x.dtype} and {w.dtype} on this GPU")
    return _product(dequantize(x, x_scale, (1, _BLOCK)), dequantize(w, w_scale, (_BLOCK, _BLOCK)), dtype)


@stand_in()
def gemm_a8w8_blockscale_bpreshuffle(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = _BF16
) -> Tensor:
    """It reads the activations' scales column by column, whatever their strides say."""
    by_column = x_scale.as_strided(x_scale.shape, (1, len(x_scale)))
    return gemm_a8w8_blockscale(x, weight_as_read(w), by_column, w_scale, dtype)


@stand_in()
def gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = _BF16,
    y: Tensor | None = None,
    config: Any = None,
) -> Tensor:
    return _product(dequantize_mxfp4(x, x_scales), dequantize_mxfp4(w, w_scales), dtype, out=y)


@stand_in()
def gemm_a4w4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    *,
    dtype: torch.dtype = _BF16,
    bpreshuffle: bool = True,
) -> Tensor:
    weight = weight_as_read(w) if bpreshuffle else w
    return gemm_afp4wfp4(x, weight, scales_as_read(x_scales, x), scales_as_read(w_scales, w), dtype)


@stand_in()
def gemm_afp4wfp4_preshuffle(*args: Any) -> None:
    """vLLM imports it beside `gemm_afp4wfp4`, and calls it only for tuned shapes."""
    require(False, "gemm_afp4wfp4_preshuffle")


def _batched(
    x: Tensor, dtype: torch.dtype, columns: int, out: Tensor | None, transpose: bool
) -> tuple[Tensor, Tensor]:
    """The result, and a view of it as `[batch, rows, columns]`."""
    shape = (*(x.shape[1::-1] if transpose else x.shape[:2]), columns)
    out = x.new_empty(shape, dtype=dtype) if out is None else out
    refuse_unless(out.shape == shape, f"a batched product of shape {shape} into {tuple(out.shape)}")
    return out, out.transpose(0, 1) if transpose else out


@stand_in("config")
def batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant(
    X: Tensor,
    WQ: Tensor,
    w_scale: Tensor,
    group_size: int = _BLOCK,
    bias: Tensor | None = None,
    dtype: torch.dtype = _BF16,
    YQ: Tensor | None = None,
    transpose_bm: bool = False,
) -> Tensor:
    out, by_batch = _batched(X, dtype, WQ.shape[1], YQ, transpose_bm)
    if not steps.is_loading:  # vLLM then calls it for a thousand batch sizes, only to have it compiled
        _product(rounded_to_fp8(X, group_size, WQ.dtype), WQ.float() * w_scale, dtype, bias, by_batch)
    return out


@stand_in("config", "prequant")
def batched_gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = _BF16,
    y: Tensor | None = None,
    transpose_bm: bool = False,
    y_scale: Tensor | None = None,
) -> Tensor:
    out, by_batch = _batched(x, dtype, w.shape[1], y, transpose_bm)
    weight = dequantize_mxfp4(w, w_scales)
    _product(rounded_to_mxfp4(x), weight if y_scale is None else weight / y_scale, dtype, out=by_batch)
    return out


def scaled_mm(
    x: Tensor, w: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """`torch._scaled_mm`, which ROCm runs in hipBLASLt."""
    require(
        scale_a.numel() <= len(x) and scale_b.numel() <= w.shape[1], "torch._scaled_mm with scales of blocks"
    )
    return gemm_a8w8(x, w.T, scale_a, scale_b, bias, out_dtype)
