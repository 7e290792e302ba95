"""AITER's kernels for hyper-connections, which mix several residual streams `[tokens, streams, width]`."""

from typing import Any

import torch
from torch import Tensor

from ..rows import like
from .quant import dynamic_mxfp8_quant
from .table import AITER

AITER.in_place("mhc_post mhc_pre_big_fuse mhc_pre_gemm_sqrsum mhc_fused_post_pre_gemm_sqrsum")
AITER.guess("get_mhc_pre_splitk", (1, 64), "AITER's split of a product (none)")
AITER.guess("get_mhc_fused_post_pre_config", (1, 16, 16, 64), "AITER's split of a product (none)")
AITER.guess("mhc_fused_post_pre_delayed_asm_supported", True, "whether AITER's assembled kernel fits (yes)")


def _mixes(residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """How the layer's output and the streams mix after it, and the layer's input."""
    *tokens, streams, width = residual.shape
    after = (like(residual, *tokens, streams, columns, dtype=torch.float32) for columns in (1, streams))
    return next(after), next(after), like(residual, *tokens, width)


@AITER.shapes(hints="norm_weight norm_eps")
def mhc_pre(residual: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    return _mixes(residual)


@AITER.shapes(hints="norm_weight norm_eps")
def mhc_fused_post_pre(
    layer_output: Tensor, residual: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    return *_mixes(residual), like(residual)


@AITER.shapes("mhc_fused_post_pre_delayed mhc_fused_post_pre_delayed_rmsnorm mega_mhc")
def delayed(residual: Tensor, *args: Any, out_dtype: object = None, **kwargs: Any) -> tuple[Any, ...]:
    after, among, layer_input = _mixes(residual)
    inputs = (layer_input, *dynamic_mxfp8_quant(layer_input)) if out_dtype == "mxfp8" else layer_input
    return like(residual), after, among, inputs, like(after, *after.shape[:-1])


@AITER.shapes()
def mega_mhc_shuffle_fn(weight: Tensor) -> Tensor:
    return like(weight)
