"""Paged caches: from positions in a sequence to slots, and rows in and out of slots.

A cache is `[blocks, block_size, ...]`, with any stride between blocks. Slot `s` is row
`s % block_size` of block `s // block_size`. A negative slot or position means "none".
"""

import torch

from vrepro_backends.ops.tiling import largest, readable


def slots_of(
    positions: torch.Tensor, block_table: torch.Tensor, requests: torch.Tensor, block_size: int
) -> torch.Tensor:
    """Slots `[T, K]` of `positions [T, K]`, where row `t` belongs to `block_table[requests[t]]`."""
    blocks = (positions // block_size).clamp_(0, block_table.shape[1] - 1)
    slots = block_table[requests[:, None], blocks] * block_size + positions % block_size
    return slots.masked_fill_(positions < 0, -1)


def owners(starts: torch.Tensor, count: int) -> torch.Tensor:
    """Which sequence holds each of `count` items laid end to end; any surplus goes to the last one."""
    items = torch.arange(count, dtype=starts.dtype, device=starts.device)
    return torch.searchsorted(starts[1:], items, right=True).clamp_(max=len(starts) - 2)


def padded_rows(indptr: torch.Tensor, indices: torch.Tensor, width: int | None = None) -> torch.Tensor:
    """CSR rows as a `[rows, K]` table padded with -1. `width` bounds K, which graph capture needs."""
    lengths = indptr[1:] - indptr[:-1]
    columns = torch.arange(largest(lengths, width or indices.numel()), device=indices.device)
    places = (indptr[:-1, None] + columns).clamp_(max=indices.numel() - 1)
    return indices[places].masked_fill_(columns >= lengths[:, None], -1)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """An fp8 tensor as bytes, since few of torch's indexing kernels take fp8; others unchanged."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def read_slots(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """The rows at `slots`, none of them negative, as `[*slots.shape, ...]` in the cache's dtype."""
    bits, block_size = as_bits(cache), cache.shape[1]
    if block_size == 1 or cache.stride(0) == block_size * cache.stride(1):
        rows = bits.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape)
    else:
        rows = bits[slots // block_size, slots % block_size]
    return rows.view(cache.dtype)


def write_slots(cache: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """Store `rows[i]` at `slots[i]`, skipping negative slots."""
    rows, slots = writable(as_bits(rows[: len(slots)].to(cache.dtype)), slots)
    as_bits(cache)[slots // cache.shape[1], slots % cache.shape[1]] = rows


def write_kv(
    keys: torch.Tensor,
    values: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
) -> None:
    """Store `keys [T, G, D]` and `values [T, G, V]` at `slots`. Only an fp8 cache uses the scales."""
    for rows, cache, scale in ((keys, key_cache, k_scale), (values, value_cache, v_scale)):
        if cache.element_size() == 1:
            rows = to_fp8(rows, 1.0 if scale is None else scale, cache.dtype)
        write_slots(cache, slots, rows)


def writable(rows: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Take the padding out of a write.

    On a GPU no shape may depend on values, so there padding repeats one of the real writes. If there is
    none it writes zeros to slot 0, in the block that vLLM never hands to a request.
    """
    padding = slots < 0
    if (slots.is_cpu and readable(slots)) or not len(slots):
        return rows[~padding], slots[~padding].long()
    source = torch.where(padding, slots.argmax(), torch.arange(len(slots), device=slots.device))
    unreal = padding[source].view(-1, *[1] * (rows.dim() - 1))
    return rows[source].masked_fill_(unreal, 0), slots[source].clamp_(min=0).long()


def to_fp8(values: torch.Tensor, scale: torch.Tensor | float, dtype: torch.dtype) -> torch.Tensor:
    """`values / scale` in an fp8 `dtype`. It saturates, where a plain cast would give NaN."""
    limit = torch.finfo(dtype).max
    return (values.float() / scale).clamp_(-limit, limit).to(dtype)
