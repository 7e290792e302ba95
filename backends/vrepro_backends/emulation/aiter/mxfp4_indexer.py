"""AITER's indexer over keys in MXFP4, which DeepSeek-V4 takes on gfx950."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vrepro_backends.events import stand_in_ran
from vrepro_backends.ops.paging import owners
from vrepro_backends.ops.quantization import MX_GROUP, dequantize_mxfp4, quantize_mxfp4

from ..memory_check import indices as check
from ..rows import AITER_STAND_IN, like, require
from ..vllm_ops.rotary import with_rotated_end
from .indexer import UNWRITTEN, visible_keys
from .quant import mxfp4_of
from .table import AITER

_LOGITS = "aiter.ops.triton.attention.pa_mqa_logits_mxfp4"
# Tokens in a run of a page, bytes in a chunk of a key, and the lanes over which its scales lie.
_LAYOUT = (16, 16, 4)

AITER.guess(
    "cache_format",
    {"n_per_tile": 16, "d_per_tile": 16},
    "the tiles of AITER's MXFP4 pages (16 by 16)",
    _LOGITS,
)
AITER.guess("select_config", {"target_wgs": 1024}, "the workgroups of AITER's MXFP4 indexer (1,024)", _LOGITS)
AITER.constant("SCHED_SLOT_CAP", 1024, _LOGITS)


@AITER.computes(_LOGITS)
def build_schedule(*args: Any, **kwargs: Any) -> None:
    """The kernel can do without one."""


def _places(entries: Tensor, page_size: int, width: int, layout: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The bytes of its page that hold each entry's values, and those that hold its scales."""
    run, chunk, lanes = layout
    first, token = (entries // run * run)[:, None], (entries % run)[:, None]
    byte, scale = (torch.arange(count, device=entries.device) for count in (width // 2, width // MX_GROUP))
    values = first * len(byte) + (byte // chunk * run + token) * chunk + byte % chunk
    scales = first * len(scale) + (scale % lanes * run + token) * (len(scale) // lanes) + scale // lanes
    return values, page_size * len(byte) + scales


@AITER.computes("aiter.ops.triton.fusions.k_norm_rope_mxfp4_cache")
def k_norm_rope_mxfp4_cache(
    k: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    weight: Tensor,
    epsilon: float,
    cache: Tensor,
    slots: Tensor,
    ratio: int,
    shuffle: tuple[int, ...] | None = None,
) -> None:
    """Only the last token of a group of `ratio` has a key, which is rotated as for the first."""
    require(shuffle is not None, "k_norm_rope_mxfp4_cache without a shuffle")
    rows = ((slots >= 0) & ((positions[: len(slots)] + 1) % ratio == 0)).nonzero()[:, 0]
    slots, size = slots[rows].long(), cache.shape[1]
    check.inside("k_norm_rope_mxfp4_cache", "slot", slots, len(cache) * size, cache, store=True)
    normed = F.rms_norm(k[rows].float(), weight.shape, weight.float(), epsilon).to(k.dtype)
    keys = with_rotated_end(normed[:, None], cos_sin[positions[rows] // ratio * ratio])[:, 0]
    places = _places(slots % size, size, k.shape[1], shuffle or _LAYOUT)
    for columns, part in zip(places, quantize_mxfp4(keys), strict=True):
        cache.flatten(1)[slots[:, None] // size, columns] = part


@AITER.computes(
    "aiter.ops.triton.rope.q_rope_mxfp4_quant",
    check=lambda positions, cos_sin: check.inside(
        "q_rope_mxfp4_quant", "position", positions, len(cos_sin), cos_sin
    ),
    shape=lambda q, weights: (*mxfp4_of(q), like(weights, dtype=torch.float32)),
)
def q_rope_mxfp4_quant(
    q: Tensor, positions: Tensor, cos_sin: Tensor, weights: Tensor, scale: float
) -> tuple[Tensor, ...]:
    return *quantize_mxfp4(with_rotated_end(q, cos_sin[positions])), weights.float() * scale


@AITER.computes(_LOGITS, hints="schedule")
def paged_mxfp4_mqa_logits(
    q: Tensor,
    q_scale: Tensor,
    cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    width: int,
    *,
    out_logits: Tensor,
    clean_logits: bool = True,
    row_ends: Tensor | None = None,
    query_start_loc: Tensor | None = None,
) -> None:
    """The queries are `[sequences, tokens, heads, D]`, or laid end to end as `query_start_loc` says."""
    stand_in_ran("indexer", AITER_STAND_IN)
    queries, size = dequantize_mxfp4(q, q_scale).flatten(0, -3), cache.shape[1]
    if query_start_loc is None:
        sequences = torch.arange(len(queries), device=q.device) // q.shape[1]
    else:
        sequences = owners(query_start_loc, len(queries))
    ends = visible_keys(context_lens, q.shape[1]) if row_ends is None else row_ends.flatten()
    out_logits[: len(queries), : max(int(ends.max()) + size, 0)] = -torch.inf if clean_logits else UNWRITTEN
    for sequence in sequences.unique().tolist():
        rows = (sequences == sequence).nonzero()[:, 0]
        entries = torch.arange(int(ends[rows].max()), device=q.device)
        check.inside("paged_mxfp4_mqa_logits", "column", entries // size, block_table.shape[1], block_table)
        pages = block_table[sequence, entries // size].long()
        check.inside("paged_mxfp4_mqa_logits", "block", pages, len(cache), cache)
        places = _places(entries % size, size, queries.shape[-1], _LAYOUT)
        keys = dequantize_mxfp4(*(cache.flatten(1)[pages[:, None], columns] for columns in places))
        logits = ((queries[rows] @ keys.T).relu() * weights[rows, :, None]).sum(dim=1)
        out_logits[rows, : len(entries)] = logits.where(
            entries < ends[rows, None], out_logits[rows, : len(entries)]
        )


@AITER.shapes()
def build_candidate_gather(candidates: Tensor, ends: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return like(candidates), like(ends)
