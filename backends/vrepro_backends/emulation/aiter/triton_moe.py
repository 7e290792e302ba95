"""AITER's Triton kernels for MXFP4 experts, which sort the tokens' choices and then multiply by expert."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..rows import like
from .quant import mxfp4_of
from .table import AITER, FP8

_ROUTING = "aiter.ops.triton.moe.moe_routing"


@dataclasses.dataclass
class RoutingData:
    block_m: int
    gate_scal: Tensor
    expt_hist: Tensor
    n_expts_tot: int
    n_expts_act: int
    expt_data: Any = None
    topk_ids: Tensor | None = None


AITER.constant("RoutingData", RoutingData)
AITER.constant("ExptData", lambda *buffers: buffers)
AITER.shapes("mxfp4_quant")(mxfp4_of)
AITER.shapes("downcast_to_static_fp8")(lambda x, scale: like(x, dtype=FP8))


@AITER.shapes("topk grouped_topk", f"{_ROUTING}.topk")
def choose(logits: Tensor, k: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, None]:
    return like(logits, len(logits), k), like(logits, len(logits), k, dtype=torch.int16), None


AITER.shapes("hash_routing")(lambda logits, *args, n_expts_act, **kwargs: choose(logits, n_expts_act))


@AITER.shapes()
def routing(logits: Tensor, k: int, **kwargs: Any) -> tuple[RoutingData, Tensor, Tensor]:
    """The choices' weights, and the orders in which they are gathered and scattered."""
    tokens, experts = logits.shape
    block = max(16, min(1 << (max(1, tokens * k // experts) - 1).bit_length(), 128))
    counts, gather, scatter = (like(logits, size, dtype=torch.int32) for size in (experts, *[tokens * k] * 2))
    data = RoutingData(block, like(logits, tokens * k), counts, experts, k, topk_ids=choose(logits, k)[1])
    return data, gather, scatter


AITER.shapes("routing_from_hash")(lambda logits, table, ids, k, *args, **kwargs: routing(logits, k))


@AITER.shapes()
def _compute_expt_data_internal(experts: int, choices: int, block: int, device: Any) -> tuple[Any, ...]:
    sizes = (experts + 1, experts + 1, experts + choices // block)
    return *(torch.empty(size, dtype=torch.int32, device=device) for size in sizes), 1, 512, 5


@AITER.shapes()
def ep_sort_routing(weights: Tensor, ids: Tensor, expert_map: Tensor, experts: int, *args: Any) -> Any:
    counts, gather, scatter, is_local = (
        like(ids, size, dtype=torch.int32) for size in (experts + 1, *[ids.numel()] * 3)
    )
    return counts, gather, scatter, like(weights, ids.numel()), is_local, None


@AITER.shapes("moe_gemm_a16w4 moe_gemm_a8w4 moe_gemm_a8w8 moe_gemm_a4w4")
def moe_gemm(x: Tensor, w: Tensor, *args: Any, **options: Any) -> Tensor:
    data = options.get("routing_data") or args[-1]
    gather, scatter = options.get("gather_indx"), options.get("scatter_indx")
    rows = len(x if gather is None else gather) if scatter is None else len(scatter) // data.n_expts_act
    columns = (data.block_m == 16 and options.get("unpadded_N")) or w.shape[-1]
    columns //= 2 if options.get("apply_swiglu") else 1
    return like(x, rows, columns, dtype=options.get("out_dtype", torch.bfloat16))
