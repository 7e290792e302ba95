"""Our ops on AITER's kernels, under the names and signatures of their references.

Each takes only what AITER's source shows it to support, and raises `NotImplementedError` for the rest
before it writes anything. None waits for the device.
"""

import torch
import torch.nn.functional as F

from vrepro_backends.ops.routing import with_shared_experts

_MLA_HEADS = 16  # the assembly kernel's width; fewer heads are repeated to fill it
_MLA_CACHE_BYTES = 1 << 32  # its offsets have 32 bits, and wrap with no error
# AITER takes other variants of the indexer's kernel above 1,024 and 4,096 rows, and for 2 GiB of logits.
_INDEXER_ROWS, _LOGITS_BYTES = 1024, 256 << 20
_ALIGNMENT = 16  # Triton compiles anew for a size that is 1, a multiple of this, or neither


def sparse_mla(
    q: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
    value_dim: int = 512,
    kv_scale: torch.Tensor | float = 1.0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    tokens, heads, dim = q.shape
    if (dim, value_dim) != (576, 512) or _MLA_HEADS % heads:
        raise NotImplementedError(f"it needs dims 576 and 512, and heads that divide {_MLA_HEADS}")
    if not (q.dtype == cache.dtype == torch.bfloat16 and cache.is_contiguous()):
        raise NotImplementedError("it needs bf16 queries and a contiguous bf16 cache")
    if cache.nbytes > _MLA_CACHE_BYTES:
        raise NotImplementedError("it cannot address more than 4 GiB of cache in a layer")
    from aiter.mla import mla_decode_fwd

    # Every query is a sequence of one-token pages. One that has none reads slot 0, and is zeroed below.
    counts = (slots >= 0).sum(dim=1)
    page_starts = F.pad(counts.clamp(min=1).cumsum(0), (1, 0)).int()
    columns = torch.arange(slots.shape[1], device=q.device)
    listed = columns < counts.clamp(min=1)[:, None]
    places = torch.where(listed, page_starts[:-1, None] + columns, slots.numel())  # or one spare place
    pages = torch.zeros(slots.numel() + 1, dtype=torch.int32, device=q.device)
    pages[places] = slots.sort(dim=1, descending=True).values.clamp_(min=0).int()

    copies = _MLA_HEADS // heads
    wide = q.new_empty(tokens, _MLA_HEADS, value_dim)
    mla_decode_fwd(
        q.repeat_interleave(copies, dim=1),
        cache.view(-1, 1, 1, dim),
        wide,
        torch.arange(tokens + 1, dtype=torch.int32, device=q.device),
        page_starts,
        pages[:-1],
        torch.ones(tokens, dtype=torch.int32, device=q.device),
        1,
        sm_scale=scale * kv_scale,
    )
    result = (wide[:, ::copies] * kv_scale).masked_fill_(counts[:, None, None] == 0, 0)
    return result if out is None else out.copy_(result)


def _padded(rows: torch.Tensor) -> torch.Tensor:
    """A copy whose last row is repeated up to a multiple of the alignment."""
    taken = torch.arange(len(rows) + -len(rows) % _ALIGNMENT, device=rows.device).clamp_(max=len(rows) - 1)
    return rows.view(torch.uint8)[taken].view(rows.dtype) if rows.element_size() == 1 else rows[taken]


def indexer_topk(
    q: torch.Tensor,
    k: torch.Tensor,
    k_scales: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    out: torch.Tensor,
) -> torch.Tensor:
    if any(size & (size - 1) for size in q.shape[1:]):
        raise NotImplementedError("its heads and their size must be powers of two")
    from aiter.ops.triton.attention.fp8_mqa_logits import fp8_mqa_logits

    out.fill_(-1)
    if not len(k):
        return out
    # Every call is alike to the compiler, so warming up with one query leaves nothing to compile later.
    keys = _padded(k), _padded(k_scales)
    fitting = _LOGITS_BYTES // (4 * len(keys[0]))
    step = min(_INDEXER_ROWS, max(_ALIGNMENT, fitting - fitting % _ALIGNMENT))
    for first in range(0, len(q), step):
        rows = slice(first, first + step)
        per_query = (_padded(tensor) for tensor in (weights[rows].float(), starts[rows], ends[rows]))
        logits = fp8_mqa_logits(_padded(q[rows]), *keys, *per_query, clean_logits=True)[: len(q[rows])]
        values, columns = logits.topk(min(out.shape[1], len(k)), dim=1)
        out[rows, : columns.shape[1]] = (columns - starts[rows, None]).masked_fill_(values == -torch.inf, -1)
    return out


def grouped_topk(
    logits: torch.Tensor,
    top_k: int,
    groups: int,
    top_groups: int,
    *,
    bias: torch.Tensor | None = None,
    scoring: str = "sigmoid",
    renormalize: bool = True,
    routed_scale: float = 1.0,
    shared_experts: int = 0,
    shared_weight: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    if groups not in (1, 2, 4, 8):
        raise NotImplementedError("it needs 1, 2, 4 or 8 groups")
    if bias is not None and groups in (2, 4):  # It merges a group's best scores over at most 8 of 64 lanes.
        raise NotImplementedError("with a bias it needs 1 or 8 groups")
    if bias is not None and not (scoring == "sigmoid" and renormalize):
        raise NotImplementedError("with a bias it needs sigmoid scores, renormalized")
    import aiter

    logits = logits.float().contiguous()  # the bias must have the logits' dtype, and should not be rounded
    weights = torch.empty(len(logits), top_k, dtype=torch.float32, device=logits.device)
    ids = torch.empty_like(weights, dtype=torch.int32)
    shared = (weights, ids, groups, top_groups, renormalize)
    if bias is None:
        aiter.grouped_topk(logits, *shared, scoring == "softmax", routed_scale)
    else:
        aiter.biased_grouped_topk(logits, bias.float(), *shared, routed_scale)
    return with_shared_experts(weights, ids, logits.shape[1], shared_experts, shared_weight)
