"""The indexer's key cache, in the layout of vLLM's and AITER's ROCm kernels.

It is bytes, `[blocks, block_size, D + 4]`. A block holds all its fp8 keys, then one fp32 scale a key.
In a shuffled block the keys are cut into tiles of 16 keys by 16 dims, stored one tile after another.
"""

import torch

from vrepro_backends.ops.paging import to_fp8, writable

TILE = 16
_SCALE_BYTES = 4
_SMALLEST_RANGE = 1e-4  # keeps the scale of an all-zero key from being zero


def quantize(
    values: torch.Tensor, dtype: torch.dtype = torch.float8_e4m3fn, power_of_two: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """Vectors `[..., D]` as fp8 and one fp32 scale each, a power of two for the `ue8m0` format."""
    # gfx942's format reaches 240, of which vLLM uses 224.
    top = 224.0 if dtype == torch.float8_e4m3fnuz else torch.finfo(dtype).max
    scales = values.abs().amax(dim=-1).float().clamp_(min=_SMALLEST_RANGE) / top
    if power_of_two:
        scales = scales.log2().ceil().exp2()
    return to_fp8(values, scales[..., None], dtype), scales


def _views(cache: torch.Tensor, shuffled: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Key bytes `[blocks, tiles, keys in a tile, pieces, dims in a piece]` and scales `[blocks, keys]`."""
    block_size, dim = cache.shape[1], cache.shape[-1] - _SCALE_BYTES
    flat = cache.view(torch.uint8).view(cache.shape[0], -1)
    keys, scales = flat[:, : block_size * dim], flat[:, block_size * dim :].view(torch.float32)
    if shuffled:
        return keys.unflatten(1, (block_size // TILE, dim // TILE, TILE, TILE)).transpose(2, 3), scales
    return keys.unflatten(1, (1, block_size, 1, dim)), scales


def write_keys(
    cache: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor, shuffled: bool
) -> None:
    """Store fp8 `keys [T, D]` and `scales [T]` at `slots [T]`, skipping negative slots."""
    key_view, scale_view = _views(cache, shuffled)
    scales, _ = writable(scales[: len(slots)], slots)
    bits, slots = writable(keys[: len(slots)].view(torch.uint8), slots)
    blocks, rows, tile = slots // cache.shape[1], slots % cache.shape[1], key_view.shape[2]
    key_view[blocks, rows // tile, rows % tile] = bits.unflatten(1, key_view.shape[3:])
    scale_view[blocks, rows] = scales


def read_blocks(
    cache: torch.Tensor, blocks: torch.Tensor, shuffled: bool, dtype: torch.dtype = torch.float8_e4m3fn
) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys `[..., B * block_size, D]` and scales `[..., B * block_size]` of `blocks [..., B]`."""
    key_view, scale_view = _views(cache, shuffled)
    keys = key_view[blocks].flatten(-2).flatten(-4, -2)
    return keys.view(dtype), scale_view[blocks].flatten(-2)


def read_keys(
    cache: torch.Tensor, slots: torch.Tensor, shuffled: bool, dtype: torch.dtype = torch.float8_e4m3fn
) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys `[N, D]` and scales `[N]` at `slots [N]`."""
    key_view, scale_view = _views(cache, shuffled)
    blocks, rows, tile = slots // cache.shape[1], slots % cache.shape[1], key_view.shape[2]
    return key_view[blocks, rows // tile, rows % tile].flatten(-2).view(dtype), scale_view[blocks, rows]
