"""Matrix products of 16-bit floats, summed in fp32 as on a GPU. torch's own are very slow on most CPUs."""

from collections.abc import Callable
from typing import Any

import torch

from vrepro_backends.emulation import steps
from vrepro_backends.emulation.tracing import is_tracing

_NARROW = (torch.bfloat16, torch.float16)
_TILE_FLOATS = 1 << 20
_FEW_ROWS = 2  # up to here, widening the weights costs more than it saves
_DECODE_ROWS = 64  # up to here, the product is quicker with the weights on the left


def _product(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`left @ right` for matrices, a few rows at a time so that the fp32 copies stay small."""
    if steps.is_profiling:
        return out
    wide = right.float()
    step = max(256, _TILE_FLOATS // max(1, *right.shape))
    for first in range(0, len(left), step):
        out[first : first + step] = left[first : first + step].float() @ wide
    return out


def _new(*shape: int, **options: Any) -> torch.Tensor:
    """While profiling nothing is written to it, so its pages cost the host nothing."""
    return (torch.zeros if steps.is_profiling else torch.empty)(*shape, **options)


def _should_widen(*tensors: torch.Tensor) -> bool:
    """Not while torch.compile traces: its graph would keep one batch size, and profiling's zeros."""
    return all(one.is_cpu and one.dtype in _NARROW for one in tensors) and not is_tracing()


def linear(
    usual: Callable[..., torch.Tensor],
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    if not _should_widen(input, weight) or input.numel() <= _FEW_ROWS * input.shape[-1]:
        return usual(input, weight, bias)
    out = _new(*input.shape[:-1], len(weight), dtype=input.dtype, device=input.device)
    rows, out_rows = input.reshape(-1, input.shape[-1]), out.view(-1, len(weight))
    if len(rows) <= _DECODE_ROWS:
        _product(weight, rows.T, out_rows.T)
    else:
        _product(rows, weight.T, out_rows)
    return out if bias is None else out.add_(bias)


def batched(
    usual: Callable[..., torch.Tensor], left: torch.Tensor, right: torch.Tensor, *dtype: Any, **options: Any
) -> torch.Tensor:
    """For `torch.mm` and `torch.bmm`. Only a GPU's take `out_dtype`."""
    if not _should_widen(left, right):
        return usual(left, right, *dtype, **options)
    out = options.get("out")
    if out is None:
        out_dtype = dtype[0] if dtype else options.get("out_dtype", left.dtype)
        out = _new(*left.shape[:-1], right.shape[-1], dtype=out_dtype, device=left.device)
    elif steps.is_profiling:
        out.zero_()
    if left.dim() == 2:
        return _product(left, right, out)
    if out.numel() + left.numel() <= _TILE_FLOATS:
        return out.copy_(left.float() @ right.float())
    for matrices in zip(left, right, out, strict=True):
        _product(*matrices)
    return out


def einsum(usual: Callable[..., torch.Tensor], equation: str, *operands: Any) -> torch.Tensor:
    dtypes = {getattr(one, "dtype", None) for one in operands}
    if len(dtypes) > 1 or None in dtypes or not _should_widen(*operands):
        return usual(equation, *operands)
    return usual(equation, *(one.float() for one in operands)).to(operands[0].dtype)
