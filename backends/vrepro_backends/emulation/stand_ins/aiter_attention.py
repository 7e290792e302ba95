"""AITER's MLA decode, and its dense attention over ragged or paged keys."""

import itertools
from typing import Any

import torch

from vrepro_backends.events import stand_in_ran
from vrepro_backends.ops.attention import attend
from vrepro_backends.ops.paging import owners, padded_rows, read_slots
from vrepro_backends.ops.sparse_mla import sparse_mla

from .. import refusals
from ..memory_check import indices as check
from . import AITER, FP8, require, stand_in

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


def _fingerprint(qo_indptr: torch.Tensor, kv_indptr: torch.Tensor) -> torch.Tensor:
    """Of each sequence's numbers of queries and keys. Sequences that only pad the batch do not count."""
    count = min(len(qo_indptr), len(kv_indptr))
    queries, keys = qo_indptr[:count].diff().long(), kv_indptr[:count].diff().long()
    factors = torch.arange(1, count, device=keys.device).square() * 40503 % 65521 + 1
    return ((keys * queries * (31 * queries + 1) * factors).sum() % (2**31 - 1)).int()


def get_mla_metadata_v1(qo_indptr: torch.Tensor, kv_indptr: torch.Tensor, *rest: Any, **tuning: Any) -> None:
    """AITER plans the work for these lengths. The stand-in notes only which lengths they were."""
    work_meta_data = rest[4]
    work_meta_data.copy_(_fingerprint(qo_indptr, kv_indptr))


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
    work_meta_data: torch.Tensor | None = None,
) -> None:
    refusals.mla_decode(q, q_scale, kv_scale)
    if work_meta_data is not None and q.is_cpu:  # A graph's capture cannot read the answer.
        is_fresh = work_meta_data[0] == _fingerprint(qo_indptr, kv_indptr)
        assert is_fresh, "AITER's MLA schedule is stale: get_mla_metadata_v1 made it for other lengths"
    stand_in_ran(_mla_op, AITER)
    scale: Any = q.shape[-1] ** -0.5 if sm_scale is None else sm_scale
    # AITER reads the scales of fp8 inputs only.
    if q.element_size() == 1 and q_scale is not None:
        scale = scale * q_scale
    rows = min(len(q), len(kv_indptr) - 1)
    cache = kv_buffer.view(-1, q.shape[-1])
    slots = check.listed("mla_decode_fwd", kv_indptr[: rows + 1], kv_indices)
    check.inside("mla_decode_fwd", "slot", slots, len(cache), kv_buffer)
    lists = padded_rows(kv_indptr[: rows + 1], kv_indices, _longest_list)
    if max_seqlen_q > 1:  # A sequence's queries are its last keys.
        starts, rows = qo_indptr[: rows + 1], len(q)
        sequences = owners(starts, rows)
        later = (starts[1:][sequences] - 1 - torch.arange(rows, device=q.device)) * causal
        seen = kv_indptr.diff()[sequences] - later
        lists = lists[sequences].masked_fill_(
            torch.arange(lists.shape[1], device=q.device) >= seen[:, None], -1
        )
    sparse_mla(
        q[:rows],
        cache,
        lists,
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


def with_sinks(
    out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A head's sink is one more score, of a key whose value is zero."""
    if sinks is None:
        return out, lse
    return out * (lse - sinks).sigmoid()[..., None], torch.logaddexp(lse, sinks.float())


def _window(window_size: tuple[int, ...] | None) -> int:
    """AITER counts the keys to the left of the query, and `attend` counts the query's own too."""
    return max(window_size[0] + 1, 0) if window_size else 0


def _spans(starts: torch.Tensor) -> list[slice]:
    return [slice(*bounds) for bounds in itertools.pairwise(starts.tolist())]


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
    sink_ptr: torch.Tensor | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    require(causal or not _window(window_size), "flash_attn_varlen_func with a window on both sides")
    refusals.grouped_heads(q.shape[1], k.shape[1])
    for starts, tokens in ((cu_seqlens_q, q), (cu_seqlens_k, k), (cu_seqlens_k, v)):
        check.ranges("flash_attn_varlen_func", "token", starts[:-1], starts[1:], tokens)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    # AITER writes no row that belongs to no sequence.
    out = q.new_full((*q.shape[:2], v.shape[-1]), torch.nan) if out is None else out
    lse = q.new_full(q.shape[:2], torch.nan, dtype=torch.float32)
    for rows, keys in zip(_spans(cu_seqlens_q), _spans(cu_seqlens_k), strict=True):
        attended = attend(q[rows], k[keys], v[keys], scale, causal, _window(window_size))
        out[rows], lse[rows] = with_sinks(*attended, sink_ptr)
    return (out, lse.T.contiguous()) if return_lse else out


@stand_in("max_seqlen_q", "max_seqlen_k")
def unified_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    *,
    seqused_k: torch.Tensor,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, ...],
    block_table: torch.Tensor,
    softcap: float = 0,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> None:
    """The caches are `[blocks, block_size, heads, D]`. AITER reads one scale, and only of what is in fp8."""

    def widened(values: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
        return (
            values.float() * scale.flatten()[0]
            if values.element_size() == 1 and scale is not None
            else values
        )

    refusals.refuse_unless(causal, "unified_attention that is not causal")
    refusals.grouped_heads(q.shape[1], k.shape[2])
    stand_in_ran("dense_attention", AITER)
    check.ranges("unified_attention", "token", cu_seqlens_q[:-1], cu_seqlens_q[1:], q)
    check.blocks_to_read("unified_attention", block_table, seqused_k, k, k.shape[1])
    for rows, length, blocks in zip(_spans(cu_seqlens_q), seqused_k.tolist(), block_table, strict=False):
        positions = torch.arange(length, device=q.device)
        slots = blocks[positions // k.shape[1]].long() * k.shape[1] + positions % k.shape[1]
        keys, values = widened(read_slots(k, slots), k_descale), widened(read_slots(v, slots), v_descale)
        attended = attend(
            widened(q[rows], q_descale), keys, values, softmax_scale, True, _window(window_size), softcap
        )
        out[rows], _ = with_sinks(*attended, sinks)


@stand_in()
def paged_attention_v1(
    out: torch.Tensor,
    workspace: torch.Tensor,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    scale: float,
    block_tables: torch.Tensor,
    cu_query_lens: torch.Tensor | None,
    context_lens: torch.Tensor,
    max_context_len: int,
    alibi_slopes: torch.Tensor | None,
    kv_cache_dtype: str,
    kv_cache_layout: str,
    logits_soft_cap: float,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    fp8_out_scale: torch.Tensor | None = None,
    partition_size: int = 256,
    mtp: int = 1,
    sliding_window: int = 0,
) -> torch.Tensor:
    is_plain = alibi_slopes is None and fp8_out_scale is None and mtp == 1 and kv_cache_layout == "NHD"
    require(is_plain, "paged_attention_v1 with ALiBi, fp8 output, several queries or another layout")
    caches = [cache.view(FP8) if cache.element_size() == 1 else cache for cache in (key_cache, value_cache)]
    unified_attention(
        query,
        *caches,
        out,
        torch.arange(len(query) + 1, device=query.device),
        seqused_k=context_lens[: len(query)],
        softmax_scale=scale,
        causal=True,
        window_size=(sliding_window - 1, 0),
        block_table=block_tables,
        softcap=logits_soft_cap,
        k_descale=k_scale,
        v_descale=v_scale,
    )
    return out
