"""vLLM's Triton kernels that prepare the indexer's queries: a long prompt has many millions of values."""

from collections.abc import Callable
from typing import Any

import torch

from vrepro_backends.ops.index_cache import quantize
from vrepro_backends.ops.key_pools import hadamard
from vrepro_backends.ops.tiling import spans, tile_floats

from ..aiter.table import FP8
from ..memory_check import indices as check
from .rotary import rotated
from .table import TRITON

_TOKENS_AT_ONCE = 256


def fused_q(kernel: Callable[..., Any], *args: Any, quantize_mqa: bool = True, **kwargs: Any) -> Any:
    return kernel(*args, quantize_mqa=True, **kwargs) if quantize_mqa else rotate_queries(*args, **kwargs)


@TRITON.computes("")
def fwht128_quant_fp8(q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows `[N, D]` after a Hadamard rotation, in fp8, and their scales `[N, 1]`."""
    rotation = hadamard(torch.eye(q.shape[1], device=q.device))
    values = q.new_empty(q.shape, dtype=torch.float8_e4m3fn)
    scales = q.new_empty(len(q), 1, dtype=torch.float32)
    for rows in spans(len(q), tile_floats(q.device) // q.shape[1]):
        values[rows], scales[rows, 0] = quantize((q[rows].float() @ rotation).to(q.dtype), values.dtype)
    return values, scales


@TRITON.computes("")
def rotate_queries(
    positions: torch.Tensor,
    q_pe: torch.Tensor,
    cos_sin: torch.Tensor,
    index_q: torch.Tensor,
    index_cos_sin: torch.Tensor,
    ql_nope: torch.Tensor,
    q_scale: torch.Tensor,
    index_weights: torch.Tensor,
    softmax_scale: float,
    head_scale: float,
    has_indexer: bool = True,
    index_rope_interleave: bool = False,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
    """The indexer's queries in fp8, its weights with their scales folded in, and attention's queries."""
    for table in (cos_sin, index_cos_sin) if has_indexer else (cos_sin,):
        check.inside("fused_q", "position", positions, len(table), table)
    turned = q_pe.new_empty(q_pe.shape)
    for rows in spans(len(positions), _TOKENS_AT_ONCE):
        turned[rows] = rotated(q_pe[rows], cos_sin[positions[rows]], interleaved=True)
    if not has_indexer:
        return None, None, turned
    queries = index_q.new_empty(index_q.shape, dtype=FP8)
    weights = index_weights.float() * (softmax_scale * head_scale)
    for rows in spans(len(positions), _TOKENS_AT_ONCE):
        exact = rotated(index_q[rows], index_cos_sin[positions[rows]], index_rope_interleave)
        queries[rows], scales = quantize(exact, FP8)
        weights[rows] *= scales
    return queries, weights, turned
