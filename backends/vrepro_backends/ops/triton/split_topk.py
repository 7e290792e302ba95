"""The top-k of `topk.py` for a few long rows: many programs share a row, a launch for each byte of a value.

In a step, a program first reads what all programs of its row counted in the step before, which settles one
more byte of the K-th best value. It then counts the next byte in its own part, or in the last step writes its
part's choices. No program waits for another or adds to shared counts, so nothing needs clearing.
"""

import torch
import triton
import triton.language as tl

from vrepro_backends.ops.triton.target import Tile, compute_units
from vrepro_backends.ops.triton.topk import ordered, pad, read, require_float_rows, row_range, write_chosen

_MAX_PARTS = 32
_PROGRAMS_PER_UNIT = 4
_BYTES = tl.constexpr(4)
_BINS = tl.constexpr(256)
# A program's record of a step is its counts, then what it knew before counting: three numbers, padded.
_RECORD = tl.constexpr(_BINS.value + 16)


@triton.jit(
    do_not_specialize=["out_stride", "keys", "k", "step"],
    do_not_specialize_on_alignment=["starts", "ends", "out"],
)
def _select_step(
    logits: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    records: tl.tensor,
    logits_stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    keys: tl.tensor,
    k: tl.tensor,
    step: tl.tensor,
    MAX_PARTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    origin, row_stop = row_range(starts, ends, row, keys)
    span = tl.cdiv(row_stop - origin, parts * 16) * 16
    first = tl.minimum(origin + part * span, row_stop)
    stop = tl.minimum(first + span, row_stop)
    logits += row * logits_stride
    records += (row * _BYTES + step) * parts * _RECORD
    bins = tl.arange(0, _BINS)

    # The K-th best value begins with the bytes of `prefix`. Of the values that do, `wanted` are taken.
    # Earlier parts hold `above` values with a larger prefix, and `equal` with this one.
    zero = tl.zeros_like(first)
    prefix, wanted, above, equal = zero, k, zero, zero
    if step > 0:
        earlier, others = records - parts * _RECORD, tl.arange(0, MAX_PARTS)[:, None]
        known = earlier + part * _RECORD + _BINS
        prefix, wanted, above = tl.load(known), tl.load(known + 1), tl.load(known + 2)
        all_counts = tl.load(earlier + others * _RECORD + bins, mask=others < parts, other=0)
        counts, before = tl.sum(all_counts, axis=0), tl.sum(tl.where(others < part, all_counts, 0), axis=0)
        chosen = tl.max(tl.where(tl.sum(counts) - tl.cumsum(counts) + counts >= wanted, bins, 0))
        prefix = prefix << 8 | chosen
        wanted -= tl.sum(tl.where(bins > chosen, counts, 0))
        above += tl.sum(tl.where(bins > chosen, before, 0))
        equal = tl.sum(tl.where(bins == chosen, before, 0))

    low = prefix.to(tl.uint32, bitcast=True)
    if step < _BYTES:
        own_counts = tl.zeros([_BINS], tl.int32)
        for start in range(first // 16 * 16, stop, TILE):
            values, visible = read(logits, start + tl.arange(0, TILE), first, stop, width)
            leading = ordered(values) >> (24 - 8 * step).to(tl.uint32)
            counted = visible & (values != -float("inf")) & (leading >> 8 == low)
            if tl.max(counted.to(tl.int32)) > 0:  # In later steps most tiles have nothing to count.
                own_counts += tl.histogram((leading & 255).to(tl.int32), _BINS, mask=counted)
        record = records + part * _RECORD
        tl.store(record + bins, own_counts)
        tl.store(record + _BINS, prefix)
        tl.store(record + _BINS + 1, wanted)
        tl.store(record + _BINS + 2, above)
    else:
        chosen_columns, taken = out + row * out_stride, tl.minimum(equal, wanted)
        written = write_chosen(
            logits, chosen_columns, origin, first, stop, width, low, 0, above + taken, wanted - taken, TILE, 1
        )
        if part == parts - 1:
            pad(chosen_columns, written, k, TILE)


def select_split(
    logits: torch.Tensor,
    keys: int,
    starts: torch.Tensor | None,
    ends: torch.Tensor,
    out: torch.Tensor,
    tile: Tile,
) -> torch.Tensor:
    """The same result as `topk.select`."""
    require_float_rows(logits, out)
    keys, wanted_parts = min(keys, logits.shape[1]), _PROGRAMS_PER_UNIT * compute_units() // max(len(out), 1)
    parts = max(1, min(wanted_parts, triton.cdiv(keys, tile.keys), _MAX_PARTS))
    records = torch.empty(len(out), _BYTES.value, parts, _RECORD.value, dtype=torch.int32, device=out.device)
    starts, ends = None if starts is None else starts.contiguous(), ends.contiguous()
    for step in range(_BYTES.value + 1):
        _select_step[len(out), parts](
            logits,
            starts,
            ends,
            out,
            records,
            logits.stride(0),
            out.stride(0),
            logits.shape[1],
            keys,
            out.shape[1],
            step,
            MAX_PARTS=_MAX_PARTS,
            TILE=tile.keys,
            num_warps=tile.warps,
        )
    return out
