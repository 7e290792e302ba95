"""vLLM's compiled ops for activations, norms, rotations and top-k."""

import inspect

import torch

from vrepro_backends.ops.indexer import topk_per_row
from vrepro_backends.ops.quantization import spread
from vrepro_backends.ops.tiling import spans, tile_floats

from ..aiter import indexer as aiter_indexer
from ..aiter import quant as aiter_quant
from ..config import described_gpu
from ..memory_check import indices as check
from ..rows import require
from .rotary import rotated
from .table import OPS


@OPS.computes("_C", writes="out")
def silu_and_mul(out: torch.Tensor, gate_up: torch.Tensor) -> None:
    out.copy_(aiter_quant.silu_and_mul(gate_up))


@OPS.computes("_C", writes="out")
def silu_and_mul_with_clamp(
    out: torch.Tensor, gate_up: torch.Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0
) -> None:
    gate, up = gate_up.float().chunk(2, dim=-1)
    gate = gate.clamp(max=limit)
    out.copy_(gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta))


@OPS.computes("_C", writes="out")
def situ_and_mul(
    out: torch.Tensor, gate_up: torch.Tensor, beta: float = 1.0, linear_beta: float = -1.0
) -> None:
    gate, up = gate_up.float().chunk(2, dim=-1)
    out.copy_(aiter_quant.situ(gate, up, beta, linear_beta))


@OPS.computes("_C", writes="out")
def rms_norm(out: torch.Tensor, values: torch.Tensor, weight: torch.Tensor, epsilon: float) -> None:
    out.copy_(torch.nn.functional.rms_norm(values.float(), weight.shape, weight.float(), epsilon))


@OPS.computes("_C", writes="values residual")
def fused_add_rms_norm(
    values: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> None:
    rms_norm(values, residual.add_(values), weight, epsilon)


@OPS.computes("_C", writes="logits")
def apply_repetition_penalties_(
    logits: torch.Tensor, in_prompt: torch.Tensor, in_output: torch.Tensor, penalties: torch.Tensor
) -> None:
    lowered = torch.where(logits > 0, logits / penalties[:, None], logits * penalties[:, None])
    logits.copy_(torch.where(in_prompt | in_output, lowered, logits))


@OPS.computes("_C", writes="out")
def static_scaled_fp8_quant(
    out: torch.Tensor, values: torch.Tensor, scale: torch.Tensor, group_shape: list[int] | None = None
) -> None:
    block = group_shape and [
        size if size > 0 else whole for size, whole in zip(group_shape, values.shape, strict=True)
    ]
    if block:
        scale = spread(scale.view(len(values) // block[0], -1), values.shape, (block[0], block[1]))
    aiter_quant.static_per_tensor_quant(out, values, scale)


@OPS.computes("_C", writes="out scale")
def dynamic_scaled_fp8_quant(out: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    aiter_quant.dynamic_per_tensor_quant(out, values, scale)


@OPS.computes("_C", writes="out scales")
def dynamic_per_token_scaled_fp8_quant(
    out: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, largest_scale: torch.Tensor | None
) -> None:
    require(largest_scale is None, "dynamic_per_token_scaled_fp8_quant with a capped scale")
    aiter_quant.dynamic_per_token_scaled_quant(out, values, scales)


@OPS.computes("_C", writes="out out_scales")
def per_token_group_fp8_quant(
    values: torch.Tensor,
    out: torch.Tensor,
    out_scales: torch.Tensor,
    group_size: int,
    smallest_range: float,
    lowest: float,
    highest: float,
    power_of_two: bool,
    is_transposed: bool = False,  # the strides of `out_scales` say these two as well
    is_aligned: bool = False,
) -> None:
    groups = values.unflatten(-1, (-1, group_size))
    for rows in spans(len(values), tile_floats(values.device) // values.shape[1:].numel()):
        scales = groups[rows].abs().amax(dim=-1).float().clamp_(min=smallest_range) / highest
        if power_of_two:
            scales = scales.log2().ceil().exp2()
        out[rows] = (groups[rows] / scales[..., None]).clamp_(lowest, highest).flatten(-2)
        out_scales[rows] = scales


@OPS.computes("_C", writes="out")
def silu_and_mul_quant(out: torch.Tensor, gate_up: torch.Tensor, scale: torch.Tensor) -> None:
    aiter_quant.static_per_tensor_quant(out, aiter_quant.silu_and_mul(gate_up.float()), scale)


@OPS.computes("_C", writes="out out_scales")
def silu_and_mul_per_block_quant(
    out: torch.Tensor,
    gate_up: torch.Tensor,
    out_scales: torch.Tensor,
    group_size: int,
    largest_scale: torch.Tensor | None = None,
    is_transposed: bool = False,
) -> None:
    require(out.is_floating_point() and largest_scale is None, "an activation to int8 or with a capped scale")
    highest = torch.finfo(out.dtype).max
    values = aiter_quant.silu_and_mul(gate_up.float())
    per_token_group_fp8_quant(values, out, out_scales, group_size, 1e-10, -highest, highest, False)


@OPS.computes("_C", writes="query key")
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


@OPS.computes("_C", writes="indices")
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


@OPS.computes("_C", writes="out out_lse")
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


OPS.computes("_C", writes="indices values")(inspect.unwrap(aiter_indexer.top_k_per_row_decode))
OPS.shapes("meta_size")(lambda: 0)  # vLLM calls it to see whether it has the custom all-reduce
OPS.shapes("qr_max_size")(lambda: 2**31)  # and this one for the quick all-reduce
OPS.shapes("get_max_shared_memory_per_block_device_attribute")(
    lambda device: described_gpu().shared_memory_bytes
)
