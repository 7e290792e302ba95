"""The top-k of `topk.py` for long rows whose maxima, by groups of neighbours, are already known.

The best K columns lie in the K groups with the best maxima, and none is below the least of those maxima. So a
program selects among a row's maxima, gathers the few values that are left, and selects among those. Order is
kept, and with it the rule for ties.
"""

import torch
import triton
import triton.language as tl

from vrepro_backends.ops.triton.target import Tile
from vrepro_backends.ops.triton.topk import ordered, pad, read, require_float_rows, row_range, select_row

GROUP = tl.constexpr(8)  # 32 bytes, the least that a GPU reads


@triton.jit
def _gather(
    logits: tl.tensor,
    stop: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    kept_values: tl.tensor,
    kept_columns: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Keep the members of the first `count` of `groups` that reach `low`, and give their number."""
    kept = tl.zeros_like(count)
    for start in range(0, count, TILE):
        places = start + tl.arange(0, TILE)
        group = tl.load(groups + places, mask=places < count, other=0)
        columns = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        values, visible = read(logits, columns, tl.zeros_like(stop), stop, width)
        is_kept = visible & (places < count)[:, None] & (ordered(values) >= low)
        in_group = tl.sum(is_kept.to(tl.int32), axis=1)
        before_group = kept + tl.cumsum(in_group) - in_group
        targets = before_group[:, None] + tl.cumsum(is_kept.to(tl.int32), axis=1) - 1
        tl.store(kept_values + targets, values, mask=is_kept)
        tl.store(kept_columns + targets, columns, mask=is_kept)
        kept += tl.sum(in_group)
    return kept


@triton.jit(
    do_not_specialize=["out_stride", "keys", "k", "spare"], do_not_specialize_on_alignment=["ends", "out"]
)
def _select_by_groups(
    logits: tl.tensor,
    maxima: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    indices: tl.tensor,
    logits_stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    maxima_width: tl.tensor,
    keys: tl.tensor,
    k: tl.tensor,
    spare: tl.tensor,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    stop = row_range(None, ends, row, keys)[1]
    logits, maxima, out = logits + row * logits_stride, maxima + row * maxima_width, out + row * out_stride
    groups, first = indices + row * (k + spare) * (1 + GROUP), tl.zeros_like(stop)
    if stop <= (k + spare) * GROUP:  # every group would be chosen
        count, low = select_row(logits, out, first, stop, width, k, 0, TILE, STAGES)
    else:
        columns, last = groups + k + spare, tl.cdiv(stop, GROUP)
        count, low = select_row(maxima, groups, first, last, maxima_width, k, spare, TILE, STAGES)
        tl.debug_barrier()  # here and below, threads read what others wrote
        count = _gather(logits, stop, width, groups, count, low, maxima, columns, TILE // 2)
        tl.debug_barrier()
        count, low = select_row(maxima, out, first, count, maxima_width, k, 0, TILE, STAGES)
        tl.debug_barrier()
        for start in range(0, count, TILE):
            places = start + tl.arange(0, TILE)
            chosen = tl.load(out + places, mask=places < count, other=0)
            tl.store(out + places, tl.load(columns + chosen), mask=places < count)
    pad(out, count, k, TILE)


def _most_groups(k: int) -> int:
    """Taking some more groups than are needed ends their selection several passes sooner."""
    return k + k // 2


def room_for_maxima(keys: int, out: torch.Tensor) -> torch.Tensor:
    """A row for each of `out`. The values of the chosen groups are later gathered in the same place."""
    width = max(triton.cdiv(keys, GROUP.value), _most_groups(out.shape[1]) * GROUP.value)
    return out.new_empty(len(out), 16 * triton.cdiv(width, 16), dtype=torch.float32)


def select_by_groups(
    logits: torch.Tensor, maxima: torch.Tensor, keys: int, ends: torch.Tensor, out: torch.Tensor, tile: Tile
) -> torch.Tensor:
    """The same result as `topk.select`, for rows that start at zero. It overwrites `maxima`."""
    require_float_rows(logits, out)
    rows, k = out.shape
    _select_by_groups[(rows,)](
        logits,
        maxima,
        ends.contiguous(),
        out,
        out.new_empty(rows, _most_groups(k) * (1 + GROUP.value)),
        logits.stride(0),
        out.stride(0),
        logits.shape[1],
        maxima.shape[1],
        min(keys, logits.shape[1]),
        k,
        _most_groups(k) - k,
        TILE=tile.keys,
        STAGES=tile.stages,
        num_warps=tile.warps,
    )
    return out
