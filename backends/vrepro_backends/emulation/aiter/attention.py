"""AITER's MLA decode, and its dense attention over ragged or paged keys."""

import itertools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vrepro_backends import events
from vrepro_backends.events import stand_in_ran
from vrepro_backends.ops.attention import attend
from vrepro_backends.ops.paging import owners, padded_rows, read_slots
from vrepro_backends.ops.sparse_mla import sparse_mla

from ..memory_check import indices as check
from ..rows import AITER_STAND_IN, like, require
from . import checks
from .table import AITER, FP8, IS_GFX950

_SCHEDULE = "work_indptr work_info_set reduce_indptr reduce_final_map reduce_partial_map"
_MLA_LATENT, _MLA_ROW = 512, 576
# One kernel serves dense and sparse MLA. Only the request for its buffers says which a model has.
_mla_op = "mla"
_longest_list: int | None = None


def bound_lists(keys: int) -> None:
    """Say how many keys a query can have, since a graph's capture cannot read that from its lists."""
    global _longest_list
    _longest_list = keys


def schedule_buffers(*sizes: Any, is_sparse: bool = False, **tuning: Any) -> tuple[Any, ...]:
    """Sizes and types of the buffers in which AITER shares out work between compute units."""
    global _mla_op
    _mla_op = "sparse_mla" if is_sparse else "mla"
    events.deviation("The buffers of AITER's MLA schedules were taken to be tiny.")
    return (2, torch.uint64), *((size, torch.int32) for size in (2, (2, 8), 2, (2, 2), 2))


AITER.constant("get_mla_metadata_info_v1", schedule_buffers, "aiter")
AITER.constant("get_ps_metadata_info_v1", schedule_buffers)


def _fingerprint(qo_indptr: Tensor, kv_indptr: Tensor) -> Tensor:
    """Of each sequence's numbers of queries and keys. Sequences that only pad the batch do not count."""
    count = min(len(qo_indptr), len(kv_indptr))
    queries, keys = qo_indptr[:count].diff().long(), kv_indptr[:count].diff().long()
    factors = torch.arange(1, count, device=keys.device).square() * 40503 % 65521 + 1
    return ((keys * queries * (31 * queries + 1) * factors).sum() % (2**31 - 1)).long()


def _layout(heads: int, kv_dtype: torch.dtype) -> int:
    """AITER's planner and its kernel each decide, by the cache's type, whether to fold the heads."""
    may_differ = heads > 16 if IS_GFX950 else heads in (64, 128)
    return 2 * heads + (may_differ and kv_dtype.itemsize == 1)


@AITER.computes("aiter")
def get_mla_metadata_v1(qo_indptr: Tensor, kv_indptr: Tensor, *rest: Any, **tuning: Any) -> None:
    """AITER plans the work for these lengths, heads and types. The stand-in notes only which they were."""
    heads, notes = rest[1] * rest[2], rest[4].view(torch.int64)
    notes[0] = _fingerprint(qo_indptr, kv_indptr)
    notes[1] = _layout(heads, tuning.get("dtype_kv") or tuning.get("dtype_kv_nope") or torch.bfloat16)


def _check_mla_decode(
    q: Tensor,
    kv_buffer: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    max_seqlen_q: int,
    q_scale: Any,
    kv_scale: Any,
    work_meta_data: Any,
) -> None:
    checks.mla_decode(q, kv_buffer, max_seqlen_q, q_scale, kv_scale, work_meta_data)
    slots = check.listed("mla_decode_fwd", kv_indptr[: min(len(q) + 1, len(qo_indptr))], kv_indices)
    check.inside("mla_decode_fwd", "slot", slots, kv_buffer.numel() // q.shape[-1], kv_buffer)


@AITER.computes(
    "aiter.mla",
    check=_check_mla_decode,
    shape=lambda o, return_lse: (o, like(o, *o.shape[:2], dtype=torch.float32) if return_lse else None),
    hints=f"{_SCHEDULE} num_kv_splits num_kv_splits_indptr",
)
def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    *,
    sm_scale: float | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    causal: bool = True,
    work_meta_data: Tensor | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if work_meta_data is not None and q.is_cpu:  # A graph's capture cannot read the answer.
        is_fresh = work_meta_data.view(torch.int64)[0] == _fingerprint(qo_indptr, kv_indptr)
        assert is_fresh, "AITER's MLA schedule is stale: get_mla_metadata_v1 made it for other lengths"
        fits = work_meta_data.view(torch.int64)[1] == _layout(q.shape[1], kv_buffer.dtype)
        assert fits, "AITER's MLA schedule does not fit: get_mla_metadata_v1 made it for other heads or types"
    # The assembled kernels in bf16 step through rows of this width, whatever the tensors' shapes say.
    has_kernel = q.shape[-1] == _MLA_ROW or q.element_size() == 1 or o.shape[-1] != _MLA_LATENT
    assert has_kernel, f"AITER's MLA kernel reads rows of {_MLA_ROW}, and was given rows of {q.shape[-1]}"
    stand_in_ran(_mla_op, AITER_STAND_IN)
    scale: Any = q.shape[-1] ** -0.5 if sm_scale is None else sm_scale
    # AITER reads the scales of fp8 inputs only.
    if q.element_size() == 1 and q_scale is not None:
        scale = scale * q_scale
    rows = min(len(q), len(kv_indptr) - 1)
    cache = kv_buffer.view(-1, q.shape[-1])
    lists = padded_rows(kv_indptr[: rows + 1], kv_indices, _longest_list)
    if max_seqlen_q > 1:  # A sequence's queries are its last keys.
        starts, rows = qo_indptr[: rows + 1], len(q)
        sequences = owners(starts, rows)
        later = (starts[1:][sequences] - 1 - torch.arange(rows, device=q.device)) * causal
        seen = kv_indptr.diff()[sequences] - later
        lists = lists[sequences].masked_fill_(
            torch.arange(lists.shape[1], device=q.device) >= seen[:, None], -1
        )
    widen: Any = kv_scale if kv_buffer.element_size() == 1 and kv_scale is not None else 1.0
    sparse_mla(q[:rows], cache, lists, scale, value_dim=o.shape[-1], kv_scale=widen, out=o[:rows])
    if not return_lse:
        return o, None
    lse = q.new_full(q.shape[:2], torch.nan, dtype=torch.float32)
    for row, slots in enumerate(lists):
        keys = read_slots(cache[:, None], slots[slots >= 0].long()).float() * widen
        lse[row] = (q[row].float() @ keys.T * scale).logsumexp(dim=1)
    return o, lse


@AITER.computes("aiter.ops.triton.gather_kv_b_proj")
def gather_kv_b_proj(
    cache: Tensor,
    cache_scale: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    context_starts: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    k: Tensor,
    v: Tensor,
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


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """A head's sink is one more score, of a key whose value is zero."""
    if sinks is None:
        return out, lse
    return out * (lse - sinks).sigmoid()[..., None], torch.logaddexp(lse, sinks.float())


def _window(window_size: tuple[int, ...] | None) -> int:
    """AITER counts the keys to the left of the query, and `attend` counts the query's own too."""
    return max(window_size[0] + 1, 0) if window_size else 0


def _spans(starts: Tensor) -> list[slice]:
    return [slice(*bounds) for bounds in itertools.pairwise(starts.tolist())]


def _check_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, block_table: Any = None
) -> None:
    checks.flash_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table)
    if block_table is None:
        for starts, tokens in ((cu_seqlens_q, q), (cu_seqlens_k, k), (cu_seqlens_k, v)):
            check.ranges("flash_attn_varlen_func", "token", starts[:-1], starts[1:], tokens)


def _attended(q: Tensor, v: Tensor, out: Tensor | None, return_lse: bool) -> Tensor | tuple[Tensor, Tensor]:
    out = like(q, *q.shape[:-1], v.shape[-1]) if out is None else out
    return (out, like(q, q.shape[1], len(q), dtype=torch.float32)) if return_lse else out


@AITER.computes("aiter", check=_check_flash_attention, shape=_attended, hints="min_seqlen_q")
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, ...] | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    sink_ptr: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    require(causal or not _window(window_size), "flash_attn_varlen_func with a window on both sides")
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    # AITER writes no row that belongs to no sequence.
    out = q.new_full((*q.shape[:2], v.shape[-1]), torch.nan) if out is None else out
    lse = q.new_full(q.shape[:2], torch.nan, dtype=torch.float32)
    for rows, keys in zip(_spans(cu_seqlens_q), _spans(cu_seqlens_k), strict=True):
        attended = attend(q[rows], k[keys], v[keys], scale, causal, _window(window_size))
        out[rows], lse[rows] = with_sinks(*attended, sink_ptr)
    return (out, lse.T.contiguous()) if return_lse else out


@AITER.shapes("flash_attn_varlen_func", "aiter.ops.triton.mha")
def triton_flash_attention(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The Triton form has none of the compiled one's limits, and its log-sum-exp has a row a token."""
    out = _attended(q, v, kwargs.get("out"), False)
    return (out, like(q, *q.shape[:2], dtype=torch.float32)) if kwargs.get("return_lse") else out


def _check_unified_attention(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_table: Tensor,
    causal: bool,
    sinks: Any,
) -> None:
    checks.unified_attention(q, causal, sinks)
    check.ranges("unified_attention", "token", cu_seqlens_q[:-1], cu_seqlens_q[1:], q)
    if k.dim() == 4:  # A shuffled cache has five.
        check.blocks_to_read("unified_attention", block_table, seqused_k, k, k.shape[1])


@AITER.computes(
    "aiter.ops.triton.unified_attention",
    check=_check_unified_attention,
    shape=lambda out: out,
    hints="max_seqlen_q max_seqlen_k",
)
def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    *,
    seqused_k: Tensor,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, ...],
    block_table: Tensor,
    softcap: float = 0,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sinks: Tensor | None = None,
    output_scale: Tensor | None = None,
) -> Tensor:
    """The caches are `[blocks, block_size, heads, D]`. AITER reads one scale, and only of what is in fp8."""

    def widened(values: Tensor, scale: Tensor | None) -> Tensor:
        return (
            values.float() * scale.flatten()[0]
            if values.element_size() == 1 and scale is not None
            else values
        )

    require(output_scale is None, "unified_attention with fp8 output")
    stand_in_ran("dense_attention", AITER_STAND_IN)
    for rows, length, blocks in zip(_spans(cu_seqlens_q), seqused_k.tolist(), block_table, strict=False):
        positions = torch.arange(length, device=q.device)
        slots = blocks[positions // k.shape[1]].long() * k.shape[1] + positions % k.shape[1]
        keys, values = widened(read_slots(k, slots), k_descale), widened(read_slots(v, slots), v_descale)
        attended = attend(
            widened(q[rows], q_descale), keys, values, softmax_scale, True, _window(window_size), softcap
        )
        out[rows], _ = with_sinks(*attended, sinks)
    return out


@AITER.computes("torch.ops.aiter", shape=lambda out: out)
def paged_attention_v1(
    out: Tensor,
    workspace: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    scale: float,
    block_tables: Tensor,
    cu_query_lens: Tensor | None,
    context_lens: Tensor,
    max_context_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    kv_cache_layout: str,
    logits_soft_cap: float,
    k_scale: Tensor,
    v_scale: Tensor,
    fp8_out_scale: Tensor | None = None,
    partition_size: int = 256,
    mtp: int = 1,
    sliding_window: int = 0,
) -> Tensor:
    is_plain = alibi_slopes is None and fp8_out_scale is None and mtp == 1 and kv_cache_layout == "NHD"
    require(is_plain, "paged_attention_v1 with ALiBi, fp8 output, several queries or another layout")
    k, v = (cache.view(FP8) if cache.element_size() == 1 else cache for cache in (key_cache, value_cache))
    unified_attention(
        query,
        k,
        v,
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


AITER.in_place(
    "get_ps_metadata_v1 reshape_and_cache pa_fwd_asm paged_attention_common mla_prefill_ps_asm_fwd"
)
AITER.in_place("pa_sparse_prefill_opus fused_qk_rope_concat_and_cache_mla")
AITER.in_place("fused_qk_rope_reshape_and_cache fused_qk_norm_rope_cache_pts_quant_shuffle")
AITER.in_place("fused_qknorm_idxrqknorm fused_qk_norm_mrope_3d_cache_pts_quant_shuffle")
AITER.guess(
    "get_mla_decode_shape_support",
    SimpleNamespace(native=True, supported=True),
    "AITER's MLA kernels (every shape was taken to have one)",
    "aiter",
)
AITER.guess("get_meta_param", (1, None), "AITER's split of a sequence (one part)", "aiter.mla")
_GLUON_DECODE = "aiter.ops.triton.gluon.pa_decode_gluon"
AITER.in_place("pa_decode_gluon", modules=_GLUON_DECODE, must_exist=True)
AITER.guess("get_recommended_splits", 1, "AITER's split of a sequence (one part)", _GLUON_DECODE)
AITER.guess("_use_persistent_mla_decode", True, "AITER's choice of MLA kernel (the persistent one)")


@AITER.shapes()
def mla_reduce_v1(*args: Any, **kwargs: Any) -> None:
    """From 0.1.16 on, the seventh argument is the number of splits."""
    words = "mla_reduce_v1() Expected a value of type 'int' for argument 'num_kv_splits'"
    checks.native(not any(isinstance(one, Tensor) for one in args[6:7]), words)


@AITER.shapes()
def fused_mla_prefill_qkv_fp8(
    q: Tensor, k_nope: Tensor, v: Tensor, k_pe: Tensor, heads: int, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    sizes = (q.shape[-1], k_nope.shape[-1] + k_pe.shape[-1], v.shape[-1])
    return tuple(
        like(one, len(one), heads, size, dtype=dtype) for one, size in zip((q, k_nope, v), sizes, strict=True)
    )


@AITER.shapes("mla_gluon mla_decode_gluon", check=checks.mla_gluon, hints="return_lse")
def mla_gluon(
    q_nope: Tensor, q_pe: Tensor, kv_c: Tensor, o: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    return o, like(o, *o.shape[:-1], dtype=torch.float32)


@AITER.shapes("mla_decode_fwd", "aiter.ops.triton.attention.mla")
def segmented_mla_decode(q: Tensor, cache: Tensor, out: Any, *args: Any, **kwargs: Any) -> Any:
    """Without its reduction it gives each segment's output, largest score and sum. One segment is taken."""
    if not kwargs.get("skip_reduce"):
        return out
    rank, per_head = args[5], like(q, *q.shape[:2], 1, dtype=torch.float32)
    return like(per_head, *per_head.shape, rank), per_head, like(per_head)


@AITER.shapes()
def sparse_mla_fwd(q: Tensor, *args: Any, out: Any = None, return_lse: bool = False, **kwargs: Any) -> Any:
    return like(q) if out is None else out, like(q, *q.shape[:2], dtype=torch.float32) if return_lse else None


@AITER.shapes("pa_prefill_sparse flash_attn_with_kvcache")
def like_queries(q: Tensor, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    return like(q) if out is None else out
