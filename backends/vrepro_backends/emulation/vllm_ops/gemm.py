"""The matrix products that ROCm has outside AITER: vLLM's own for a few rows, and hipBLASLt's under torch."""

from typing import Any

import torch
from torch import Tensor

from ..aiter.checks import native
from ..aiter.gemm import gemm_a8w8
from ..aiter.table import IS_GFX950
from ..rows import like, require
from .table import OPS


@OPS.computes("_rocm_C", shape=lambda weight, rows: like(rows, len(rows), len(weight)))
def wvSplitK(weight: Tensor, rows: Tensor, bias: Tensor | None, compute_units: int) -> Tensor:
    return torch.nn.functional.linear(rows, weight, bias)


OPS.shapes("LLMM1")(lambda weight, rows, *rest: like(rows, len(rows), len(weight)))
OPS.shapes("wvSplitKrc")(lambda rows, weight, *rest: like(rows, len(rows), len(weight)))


def check_scaled_mm(x: Tensor, w: Tensor) -> None:
    """In the words of torch's GPU kernel. Its CPU kernel checks less, and its meta kernel has other words."""
    # hipBLASLt on gfx942 has kernels only for the fnuz types.
    native(IS_GFX950 or torch.float8_e4m3fn not in (x.dtype, w.dtype), "HIPBLAS_STATUS_NOT_SUPPORTED")
    left, right = ("x".join(map(str, one.shape)) for one in (x, w))
    native(x.shape[1] == len(w), f"mat1 and mat2 shapes cannot be multiplied ({left} and {right})")
    trailing = f"Expected trailing dimension of mat1 to be divisible by 16 but got mat1 shape: ({left})."
    native(x.shape[1] % 16 == 0, trailing)
    native(w.shape[1] % 16 == 0, f"mat2 shape ({right}) must be divisible by 16")


@OPS.computes(
    "", check=check_scaled_mm, shape=lambda x, w, out_dtype: like(x, len(x), w.shape[1], dtype=out_dtype)
)
def _scaled_mm(
    x: Tensor, w: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    is_by_row = scale_a.numel() <= len(x) and scale_b.numel() <= w.shape[1]
    require(is_by_row, "torch._scaled_mm with scales of blocks")
    return gemm_a8w8(x, w.T, scale_a, scale_b, bias, out_dtype)
