"""AITER's kernels for linear attention: gated delta nets and KDA."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor

from ..memory_check import indices as check
from ..rows import like, require
from .table import AITER

AITER.in_place("fused_rearrange_sigmoid_gated_delta_rule fused_recurrent_kda")
AITER.in_place("fused_gdn_decode_qkvz", hints="qkvz_layout query_start_loc out")
AITER.guess("gdn_prepare_flydsl_supported", True, "whether AITER's kernel fits (yes)")


def _record(**fields: Any) -> Any:
    return dataclasses.make_dataclass("Record", list(fields))(**fields)


@AITER.shapes()
def build_gated_delta_rule_prefill_metadata(lengths: list[int], cu_seqlens: Tensor, chunk_size: int) -> Any:
    chunks = like(cu_seqlens, sum(-(-length // chunk_size) for length in lengths))
    grid = _record(sequence_ids=chunks, chunk_ids=chunks)
    return _record(
        layout=_record(cu_seqlens=cu_seqlens, cu_seqlens_version=None, kernel_cu_seqlens=cu_seqlens),
        schedule=_record(grid=grid, chunk_offsets=cu_seqlens, kernel_cu_seqlens=cu_seqlens, **vars(grid)),
    )


@AITER.shapes("chunk_gated_delta_rule_opt_vk chunk_kda")
def chunked(
    *, v: Tensor, initial_state: Tensor | None = None, out: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Any]:
    return like(v) if out is None else out, None if initial_state is None else like(initial_state)


@AITER.shapes()
def fused_recurrent_kda_packed_decode(*, out: Tensor, **kwargs: Any) -> Tensor:
    return out


@AITER.shapes()
def fused_reshape_causal_conv1d_update_single_token(
    qkvz: Tensor,
    tokens: int,
    k_heads: int,
    v_heads: int,
    k_dim: int,
    v_dim: int,
    ba: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        like(qkvz, tokens, 2 * k_heads * k_dim + v_heads * v_dim),
        like(ba, tokens, v_heads),
        like(ba, tokens, v_heads),
    )


@AITER.computes(
    "aiter.ops.triton.gated_delta_net",
    shape=lambda x, k_width, v_width: tuple(
        like(x, x.shape[1], width) for width in (k_width, k_width, v_width)
    ),
    hints="block_m metadata preserve_input_dtype",
)
def causal_conv1d_split_qkv_triton_tile_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    starts: Tensor,
    k_width: int,
    v_width: int,
    *,
    cache_indices: Tensor,
    has_initial_state: Tensor | None = None,
    activation: str | None = "silu",
) -> tuple[Tensor, ...]:
    """`x` is `[channels, tokens]`. `state [slots, channels, taps]` holds each sequence's last inputs."""
    require(activation in ("silu", "swish"), f"causal_conv1d_split_qkv_triton_tile_fn with {activation}")
    check.inside("causal_conv1d_split_qkv", "slot", cache_indices.clamp(min=0), len(state), state)
    out, taps = x.new_full(x.shape, torch.nan), weight.shape[1] - 1
    for number, (start, stop) in enumerate(itertools.pairwise(starts.tolist())):
        if start < stop and (slot := int(cache_indices[number])) >= 0:
            goes_on = has_initial_state is not None and bool(has_initial_state[number])
            earlier = state[slot, :, :taps].float() if goes_on else x.new_zeros(len(x), taps).float()
            inputs = torch.cat([earlier, x[:, start:stop].float()], dim=1)
            sums = (inputs.unfold(1, taps + 1, 1) * weight[:, None]).sum(dim=2)
            out[:, start:stop] = torch.nn.functional.silu(sums if bias is None else sums + bias[:, None])
            state[slot, :, :taps] = inputs[:, -taps:]
    return tuple(part.T.contiguous() for part in out.split([k_width, k_width, v_width]))
