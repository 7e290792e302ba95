"""vLLM's compiled ops that move rows in and out of the KV cache."""

import ctypes

import torch

from vrepro_backends.ops.paging import as_bits, read_slots, to_fp8, writable, write_slots

from ..aiter.table import FP8
from ..config import config
from ..memory_check import ENABLED, allocations
from ..memory_check import indices as check
from ..memory_check.faults import fault
from ..rows import require
from .table import OPS

_UNQUANTIZED = ("auto", "float16", "bfloat16")


def is_fp8(cache_dtype: str) -> bool:
    require(cache_dtype in (*_UNQUANTIZED, "fp8", "fp8_e4m3"), f"a KV cache of type {cache_dtype}")
    return cache_dtype not in _UNQUANTIZED


def _stored(rows: torch.Tensor, cache_dtype: str, scale: torch.Tensor) -> torch.Tensor:
    return as_bits(to_fp8(rows, scale, FP8)) if is_fp8(cache_dtype) else rows


def _check_latent(latent: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
    check.slots_to_write("concat_and_cache_mla", slots, latent, cache, cache.shape[1])


def _check_flash(key: torch.Tensor, key_cache: torch.Tensor, slots: torch.Tensor) -> None:
    check.slots_to_write("reshape_and_cache_flash", slots, key, key_cache, key_cache.shape[1])


def _check_paged(key: torch.Tensor, key_cache: torch.Tensor, slots: torch.Tensor) -> None:
    check.slots_to_write("reshape_and_cache", slots, key, key_cache, key_cache.shape[3])


@OPS.computes("_C_cache_ops", writes="cache", check=_check_latent)
def concat_and_cache_mla(
    latent: torch.Tensor,
    rotary: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    cache_dtype: str,
    scale: torch.Tensor,
    scale_is_one: bool = False,
) -> None:
    rows = torch.cat([latent, rotary], dim=-1)
    write_slots(as_bits(cache), slots, _stored(rows, cache_dtype, scale))


@OPS.computes("_C_cache_ops", writes="out")
def concat_mla_q(latent: torch.Tensor, rotary: torch.Tensor, out: torch.Tensor) -> None:
    out[..., : latent.shape[-1]] = latent
    out[..., latent.shape[-1] :] = rotary


@OPS.computes("_C_cache_ops", writes="key_cache value_cache", check=_check_flash)
def reshape_and_cache_flash(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    cache_dtype: str,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
) -> None:
    for cache, rows, scale in ((key_cache, key, k_scale), (value_cache, value, v_scale)):
        write_slots(as_bits(cache), slots, _stored(rows, cache_dtype, scale))


@OPS.computes("_C_cache_ops", writes="key_cache value_cache", check=_check_paged)
def reshape_and_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    cache_dtype: str,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    interleaved_values: bool = False,
) -> None:
    """Keys lie as `[blocks, heads, D / x, block_size, x]`, values as `[blocks, heads, D, block_size]`."""
    require(not interleaved_values, "an interleaved value cache")
    for cache, rows, scale in ((key_cache, key, k_scale), (value_cache, value, v_scale)):
        by_token = as_bits(cache).movedim(3, 1)
        rows, places = writable(_stored(rows[: len(slots)], cache_dtype, scale), slots)
        by_token[places // cache.shape[3], places % cache.shape[3]] = rows.reshape(-1, *by_token.shape[2:])


def _gathered(
    kernel: str,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    starts: torch.Tensor,
    offsets: torch.Tensor | None,
) -> torch.Tensor:
    """Each sequence's cached rows from its offset on, laid end to end as `starts` says."""
    sequences = torch.repeat_interleave(starts.diff().long())
    positions = torch.arange(len(sequences), device=cache.device) - starts[sequences]
    if offsets is not None:
        positions += offsets[sequences]
    block_size = cache.shape[1]
    check.inside(kernel, "row", sequences, len(block_table), block_table)
    check.inside(kernel, "column", positions // block_size, block_table.shape[1], block_table)
    blocks = block_table[sequences, positions // block_size].long()
    check.inside(kernel, "block", blocks, len(cache), cache)
    return read_slots(cache, blocks * block_size + positions % block_size)


@OPS.computes("_C_cache_ops", writes="out")
def cp_gather_cache(
    cache: torch.Tensor,
    out: torch.Tensor,
    block_table: torch.Tensor,
    starts: torch.Tensor,
    sequences: int,
    offsets: torch.Tensor | None = None,
) -> None:
    rows = _gathered("cp_gather_cache", cache, block_table, starts[: sequences + 1], offsets)
    check.room("cp_gather_cache", len(rows), out)
    out[: len(rows)] = rows.view(out.dtype)


@OPS.computes("_C_cache_ops", writes="out")
def gather_and_maybe_dequant_cache(
    cache: torch.Tensor,
    out: torch.Tensor,
    block_table: torch.Tensor,
    starts: torch.Tensor,
    token_to_sequence: torch.Tensor,
    tokens: int,
    cache_dtype: str,
    scale: torch.Tensor,
    offsets: torch.Tensor | None = None,
) -> None:
    rows = _gathered("gather_and_maybe_dequant_cache", cache, block_table, starts, offsets)[:tokens]
    check.room("gather_and_maybe_dequant_cache", len(rows), out)
    out[: len(rows)] = rows.view(FP8).float() * scale if is_fp8(cache_dtype) else rows


def _check_copies(sources: torch.Tensor, destinations: torch.Tensor, sizes: torch.Tensor) -> None:
    for access, addresses in (("load", sources), ("store", destinations)) if ENABLED else ():
        for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
            held = allocations.containing(address)
            if not held or address + size > held.start + held.size:
                where = f"past the end of a {held.holds} tensor" if held else "in no live allocation"
                raise fault(f"Out-of-bounds {access} in swap_blocks_batch", [f"{size:,} bytes lie {where}."])


@OPS.computes("_C_cache_ops", check=_check_copies)
def swap_blocks_batch(
    sources: torch.Tensor, destinations: torch.Tensor, sizes: torch.Tensor, in_any_order: bool = False
) -> None:
    """KV offloading copies blocks between the cache and the host's memory, by their addresses."""
    require(config().mode == "cpu", "swap_blocks_batch on an NVIDIA GPU")
    for copy in zip(destinations.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*copy)
