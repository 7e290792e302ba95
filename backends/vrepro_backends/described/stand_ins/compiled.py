"""vLLM's compiled ops, under their names in `torch.ops`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from vrepro_backends.ops.experts import swiglu
from vrepro_backends.ops.indexer import topk_per_row
from vrepro_backends.ops.tiling import spans, tile_floats

from ..memory_check import indices as check
from . import aiter_indexer, cache_ops, moe_ops, require, stand_in
from .rotary import rotated


def silu_and_mul(out: torch.Tensor, gate_up: torch.Tensor) -> None:
    out.copy_(swiglu(*gate_up.chunk(2, dim=-1)))


def silu_and_mul_with_clamp(
    out: torch.Tensor, gate_up: torch.Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0
) -> None:
    require(alpha == 1 and beta == 0, "silu_and_mul_with_clamp with alpha or beta")
    gate, up = gate_up.chunk(2, dim=-1)
    out.copy_(swiglu(gate, up, limit))


def rms_norm(out: torch.Tensor, values: torch.Tensor, weight: torch.Tensor, epsilon: float) -> None:
    out.copy_(torch.nn.functional.rms_norm(values.float(), weight.shape, weight.float(), epsilon))


def fused_add_rms_norm(
    values: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> None:
    rms_norm(values, residual.add_(values), weight, epsilon)


def apply_repetition_penalties_(
    logits: torch.Tensor, in_prompt: torch.Tensor, in_output: torch.Tensor, penalties: torch.Tensor
) -> None:
    lowered = torch.where(logits > 0, logits / penalties[:, None], logits * penalties[:, None])
    logits.copy_(torch.where(in_prompt | in_output, lowered, logits))


def per_token_group_fp8_quant(
    values: torch.Tensor,
    out: torch.Tensor,
    out_scales: torch.Tensor,
    group_size: int,
    smallest_range: float,
    lowest: float,
    highest: float,
    power_of_two: bool,
    *scale_layout: bool,  # the strides of `out_scales` say it too
) -> None:
    groups = values.unflatten(-1, (-1, group_size))
    for rows in spans(len(values), tile_floats(values.device) // values.shape[1:].numel()):
        scales = groups[rows].abs().amax(dim=-1).float().clamp_(min=smallest_range) / highest
        if power_of_two:
            scales = scales.log2().ceil().exp2()
        out[rows] = (groups[rows] / scales[..., None]).clamp_(lowest, highest).flatten(-2)
        out_scales[rows] = scales


def silu_and_mul_per_block_quant(
    out: torch.Tensor,
    gate_up: torch.Tensor,
    out_scales: torch.Tensor,
    group_size: int,
    largest_scale: torch.Tensor | None = None,
    *scale_layout: bool,
) -> None:
    require(out.is_floating_point() and largest_scale is None, "an activation to int8 or with a capped scale")
    highest = torch.finfo(out.dtype).max
    values = swiglu(*gate_up.float().chunk(2, dim=-1))
    per_token_group_fp8_quant(values, out, out_scales, group_size, 1e-10, -highest, highest, False)


def rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
) -> None:
    check.inside("rotary_embedding", "position", positions, len(cos_sin_cache), cos_sin_cache)
    for tensor in (query,) if key is None else (query, key):
        heads = tensor.view(positions.numel(), -1, head_size)
        heads.copy_(rotated(heads, cos_sin_cache[positions.flatten()], interleaved=not is_neox))


def top_k_per_row_prefill(
    logits: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    indices: torch.Tensor,
    rows: int,
    stride0: int,
    stride1: int,
    k: int,
) -> None:
    aiter_indexer.check_top_k("top_k_per_row_prefill", logits, starts, ends, indices, rows)
    topk_per_row(logits, starts, ends, indices[:rows, :k])


def merge_attn_states(
    out: torch.Tensor,
    out_lse: torch.Tensor | None,
    prefix: torch.Tensor,
    prefix_lse: torch.Tensor,
    suffix: torch.Tensor,
    suffix_lse: torch.Tensor,
    tokens_with_prefix: int | None = None,
    out_scale: torch.Tensor | None = None,
) -> None:
    """Join attention over two sets of keys. The log-sum-exps are `[heads, tokens]`."""
    require(out_scale is None, "merge_attn_states with fp8 output")
    both = slice(len(out) if tokens_with_prefix is None else tokens_with_prefix)
    # Some kernels mark an empty set of keys with +inf.
    sums = torch.stack([prefix_lse[:, both], suffix_lse[:, both]]).nan_to_num(posinf=-torch.inf)
    shares = sums.softmax(dim=0).nan_to_num().mT[..., None]
    merged = shares[0] * prefix[both].nan_to_num() + shares[1] * suffix[both].nan_to_num()
    out[both.stop :], out[both] = suffix[both.stop :], merged
    if out_lse is not None:
        out_lse[:, both.stop :], out_lse[:, both] = suffix_lse[:, both.stop :], sums.logsumexp(dim=0)


# vLLM's compiler passes name these on import, which speculative decoding brings about.
_ONLY_NAMED = (
    "dynamic_per_token_scaled_fp8_quant",
    "dynamic_scaled_fp8_quant",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "rms_norm_static_fp8_quant",
    "silu_and_mul_quant",
    "static_scaled_fp8_quant",
)


def _missing(name: str) -> Callable[..., None]:
    def missing(*args: Any) -> None:
        require(False, f"_C.{name}")

    missing.__name__ = name
    return missing


OPS: dict[str, tuple[Callable[..., Any], ...]] = {
    "_C": (
        apply_repetition_penalties_,
        fused_add_rms_norm,
        merge_attn_states,
        *map(_missing, _ONLY_NAMED),
        per_token_group_fp8_quant,
        rms_norm,
        rotary_embedding,
        silu_and_mul,
        silu_and_mul_per_block_quant,
        silu_and_mul_with_clamp,
        top_k_per_row_prefill,
        aiter_indexer.top_k_per_row_decode.__wrapped__,  # type: ignore[attr-defined]
    ),
    "_C_cache_ops": (
        cache_ops.concat_and_cache_mla,
        cache_ops.concat_mla_q,
        cache_ops.cp_gather_cache,
        cache_ops.gather_and_maybe_dequant_cache,
        cache_ops.reshape_and_cache,
        cache_ops.reshape_and_cache_flash,
    ),
    "_moe_C": (moe_ops.moe_align_block_size, moe_ops.moe_sum, moe_ops.topk_softmax),
}


def register(_: ModuleType) -> None:
    for namespace, functions in OPS.items():
        for function in functions:
            op: Any = stand_in()(function)
            op.default = op
            setattr(getattr(torch.ops, namespace), function.__name__, op)
