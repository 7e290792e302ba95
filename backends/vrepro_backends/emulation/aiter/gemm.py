"""AITER's matrix products. Each widens its operands, and multiplies them in fp32."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vrepro_backends.ops.quantization import dequantize, dequantize_mxfp4, rounded_to_fp8, rounded_to_mxfp4

from .. import steps
from ..rows import like, require
from ..tracing import is_tracing
from . import checks
from .shuffle import scales_as_read, weight_as_read
from .table import AITER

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


def _linear(x: Tensor, w: Tensor, dtype: torch.dtype | None, y: Tensor | None = None) -> Tensor:
    return like(x, *x.shape[:-1], len(w), dtype=dtype) if y is None else y


@AITER.computes("", "tuned_gemm", shape=lambda x, weight, otype: _linear(x, weight, otype))
def mm(x: Tensor, weight: Tensor, bias: Tensor | None = None, otype: torch.dtype | None = None) -> Tensor:
    if otype in (None, x.dtype):
        return torch.nn.functional.linear(x, weight, bias)
    return _product(x.float(), weight.float(), otype, bias)


AITER.constant("tgemm", SimpleNamespace(mm=mm), "aiter.tuned_gemm")


@AITER.computes(
    "aiter aiter.ops.triton.gemm.basic.gemm_a8w8", "gemm_a8w8 gemm_a8w8_CK", shape=_linear, hints="backend"
)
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


@AITER.computes("aiter", check=checks.scaled_gemm, shape=_linear)
def gemm_a8w8_bpreshuffle(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = _BF16,
) -> Tensor:
    return gemm_a8w8(x, weight_as_read(w), x_scale, w_scale, bias, dtype)


@AITER.computes("aiter aiter.ops.triton.gemm_a8w8_blockscale", check=checks.scaled_gemm, shape=_linear)
def gemm_a8w8_blockscale(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = _BF16
) -> Tensor:
    return _product(dequantize(x, x_scale, (1, _BLOCK)), dequantize(w, w_scale, (_BLOCK, _BLOCK)), dtype)


@AITER.computes("aiter", check=checks.scaled_gemm, shape=_linear)
def gemm_a8w8_blockscale_bpreshuffle(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = _BF16
) -> Tensor:
    """It reads the activations' scales column by column, whatever their strides say."""
    by_column = x_scale.as_strided(x_scale.shape, (1, len(x_scale)))
    return gemm_a8w8_blockscale(x, weight_as_read(w), by_column, w_scale, dtype)


@AITER.computes("aiter.ops.triton.gemm_afp4wfp4", shape=_linear)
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


@AITER.computes("aiter", shape=_linear)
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


@AITER.shapes(modules="aiter.ops.triton.gemm_afp4wfp4", must_exist=True)
def gemm_afp4wfp4_preshuffle(x: Tensor, w: Tensor, *args: Any, **kwargs: Any) -> Any:
    """vLLM calls it only for tuned shapes."""
    require(False, "gemm_afp4wfp4_preshuffle")


def _batched(x: Tensor, w: Tensor, dtype: torch.dtype, y: Tensor | None, transpose_bm: bool) -> Tensor:
    shape = (*(x.shape[1::-1] if transpose_bm else x.shape[:2]), w.shape[1])
    checks.asserts(y is None or y.shape == shape, "Output dimension error")
    return like(x, *shape, dtype=dtype) if y is None else y


@AITER.computes(
    "aiter.ops.triton.batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant",
    shape=lambda X, WQ, dtype, YQ, transpose_bm: _batched(X, WQ, dtype, YQ, transpose_bm),
    hints="config",
)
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
    out = _batched(X, WQ, dtype, YQ, transpose_bm)
    by_batch = out.transpose(0, 1) if transpose_bm else out
    if not steps.is_loading:  # vLLM then calls it for a thousand batch sizes, only to have it compiled
        _product(rounded_to_fp8(X, group_size, WQ.dtype), WQ.float() * w_scale, dtype, bias, by_batch)
    return out


@AITER.computes("aiter.ops.triton.batched_gemm_a16wfp4", shape=_batched, hints="config prequant")
def batched_gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = _BF16,
    y: Tensor | None = None,
    transpose_bm: bool = False,
    y_scale: Tensor | None = None,
) -> Tensor:
    out = _batched(x, w, dtype, y, transpose_bm)
    by_batch = out.transpose(0, 1) if transpose_bm else out
    weight = dequantize_mxfp4(w, w_scales)
    _product(rounded_to_mxfp4(x), weight if y_scale is None else weight / y_scale, dtype, out=by_batch)
    return out


AITER.in_place("hipb_create_extension")
AITER.shapes("fused_bf16_bmm_cat_quant_pad_mla")(lambda *args, out, **kwargs: out)


@AITER.shapes("gemm_a16w16 gemm_a16w32")
def unquantized(
    x: Tensor, w: Tensor, bias: Any = None, dtype: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    return _linear(x, w, dtype or kwargs.get("otype"))


@AITER.shapes()
def batched_gemm_bf16(x: Tensor, w: Tensor, *args: Any, transpose_bm: bool = False, **kwargs: Any) -> Tensor:
    return _batched(x, w, x.dtype, kwargs.get("YQ"), transpose_bm)


@AITER.shapes("batched_gemm_a8w8_mxscale batched_gemm_a8w8_mxscale_bpreshuffle")
def grouped(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor, dtype: torch.dtype) -> Tensor:
    return like(x, *x.shape[:2], weight.shape[1], dtype=dtype)
