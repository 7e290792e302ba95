"""AITER's MLA decode and variable-length attention."""

from typing import Any

import torch

from vrepro_backends.events import stand_in_ran
from vrepro_backends.ops.attention import ragged_attention
from vrepro_backends.ops.paging import padded_rows, read_slots
from vrepro_backends.ops.sparse_mla import sparse_mla

from ..memory_check import indices as check
from . import AITER, require, stand_in

_SCHEDULE = (
    "work_meta_data",
    "work_indptr",
    "work_info_set",
    "reduce_indptr",
    "reduce_final_map",
    "reduce_partial_map",
)
# One kernel serves dense and sparse MLA. Only the request for its buffers says which a model has.
_mla_op = "mla"
_longest_list: int | None = None


def bound_lists(keys: int) -> None:
    """Say how many keys a query can have, since a graph's capture cannot read that from its lists."""
    global _longest_list
    _longest_list = keys


def get_mla_metadata_info_v1(*sizes: Any, is_sparse: bool, **tuning: Any) -> tuple[Any, ...]:
    """Sizes and types of the buffers in which AITER shares out work between compute units."""
    global _mla_op
    _mla_op = "sparse_mla" if is_sparse else "mla"
    return tuple((1, torch.int32) for _ in _SCHEDULE)


def get_mla_metadata_v1(*buffers: Any, **tuning: Any) -> None:
    """Fills those buffers. The result does not depend on them, and the stand-in never reads them."""


@stand_in(*_SCHEDULE, "num_kv_splits", "num_kv_splits_indptr")
def mla_decode_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    o: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_last_page_lens: torch.Tensor,
    max_seqlen_q: int,
    *,
    sm_scale: float | None = None,
    q_scale: torch.Tensor | None = None,
    kv_scale: torch.Tensor | None = None,
    causal: bool = True,
) -> None:
    require(max_seqlen_q == 1, "mla_decode_fwd with several queries a sequence")
    stand_in_ran(_mla_op, AITER)
    scale: Any = q.shape[-1] ** -0.5 if sm_scale is None else sm_scale
    # AITER reads the scales of fp8 inputs only.
    if q.element_size() == 1 and q_scale is not None:
        scale = scale * q_scale
    rows = min(len(q), len(kv_indptr) - 1)
    cache = kv_buffer.view(-1, q.shape[-1])
    slots = check.listed("mla_decode_fwd", kv_indptr[: rows + 1], kv_indices)
    check.inside("mla_decode_fwd", "slot", slots, len(cache), kv_buffer)
    sparse_mla(
        q[:rows],
        cache,
        padded_rows(kv_indptr[: rows + 1], kv_indices, _longest_list),
        scale,
        value_dim=o.shape[-1],
        kv_scale=kv_scale if kv_buffer.element_size() == 1 and kv_scale is not None else 1.0,
        out=o[:rows],
    )


@stand_in()
def gather_kv_b_proj(
    cache: torch.Tensor,
    cache_scale: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    context_starts: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor | None,
    k: torch.Tensor,
    v: torch.Tensor,
) -> None:
    """Expand cached latent rows into every head's keys and values."""
    require(weight_scale is None and cache.shape[1] == 1, "gather_kv_b_proj with scaled weights or blocks")
    check.inside(
        "gather_kv_b_proj", "slot", check.listed("gather_kv_b_proj", kv_indptr, kv_indices), len(cache), cache
    )
    rows = read_slots(cache, kv_indices[: len(k)])
    if rows.element_size() == 1:
        rows = (rows.float() * cache_scale).to(k.dtype)
    rank = weight.shape[1]
    heads = torch.nn.functional.linear(rows[:, :rank], weight).unflatten(1, (k.shape[1], -1))
    plain = heads.shape[-1] - v.shape[-1]
    k[..., :plain], k[..., plain:] = heads[..., :plain], rows[:, None, rank:]
    v.copy_(heads[..., plain:])


@stand_in("max_seqlen_q", "max_seqlen_k", "min_seqlen_q")
def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, ...] | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    require(window_size is None or window_size[0] < 0, "flash_attn_varlen_func with a window")
    for starts, tokens in ((cu_seqlens_q, q), (cu_seqlens_k, k), (cu_seqlens_k, v)):
        check.ranges("flash_attn_varlen_func", "token", starts[:-1], starts[1:], tokens)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    result, log_sum_exp = ragged_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, scale, causal)
    if out is not None:
        result = out.copy_(result)
    return (result, log_sum_exp.T.contiguous()) if return_lse else result
