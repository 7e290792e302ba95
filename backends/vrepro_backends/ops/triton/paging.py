"""The twin of `ops.paging.write_kv`: one launch, where torch needs two dozen."""

import torch
import triton
import triton.language as tl

from vrepro_backends.ops.triton.target import require_dense_rows


@triton.jit
def _copy_row(
    source: tl.tensor,
    target: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    dims = tl.arange(0, PADDED)
    row = tl.load(source + dims, mask=dims < DIM)
    if LIMIT is not None:
        row = row.to(tl.float32)
        if scale is not None:
            row = tl.div_rn(row, tl.load(scale).to(tl.float32))
        row = tl.where(row > LIMIT, LIMIT, tl.where(row < -LIMIT, -LIMIT, row))
    tl.store(target + dims, row.to(target.dtype.element_ty), mask=dims < DIM)


@triton.jit(do_not_specialize_on_alignment=["slots", "k_scale", "v_scale"])
def _write(
    keys: tl.tensor,
    values: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    key_cache_strides: tl.tuple,
    value_cache_strides: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
    KEY: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        block, row = slot // BLOCK_SIZE, slot % BLOCK_SIZE
        keys += token * key_strides[0] + head * key_strides[1]
        key_cache += block * key_cache_strides[0] + row * key_cache_strides[1] + head * key_cache_strides[2]
        _copy_row(keys, key_cache, k_scale, KEY, PADDED_KEY, LIMIT)
        if VALUE:
            values += token * value_strides[0] + head * value_strides[1]
            value_cache += block * value_cache_strides[0] + row * value_cache_strides[1]
            _copy_row(
                values, value_cache + head * value_cache_strides[2], v_scale, VALUE, PADDED_VALUE, LIMIT
            )


def write_kv(
    keys: torch.Tensor,
    values: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
) -> None:
    if keys.shape[1:] != key_cache.shape[2:] or values.shape[1:] != value_cache.shape[2:]:
        raise ValueError(
            f"Keys {tuple(keys.shape)} and values {tuple(values.shape)} do not match the caches "
            f"{tuple(key_cache.shape)} and {tuple(value_cache.shape)}: they need their heads and head sizes."
        )
    require_dense_rows(keys=keys, values=values, key_cache=key_cache, value_cache=value_cache, slots=slots)
    is_fp8 = key_cache.element_size() == 1
    _write[min(len(slots), len(keys)), keys.shape[1]](
        keys,
        values,
        key_cache,
        value_cache,
        slots,
        k_scale if is_fp8 else None,
        v_scale if is_fp8 else None,
        keys.stride()[:2],
        values.stride()[:2],
        key_cache.stride()[:3],
        value_cache.stride()[:3],
        BLOCK_SIZE=key_cache.shape[1],
        KEY=keys.shape[2],
        PADDED_KEY=triton.next_power_of_2(keys.shape[2]),
        VALUE=values.shape[2],
        PADDED_VALUE=triton.next_power_of_2(values.shape[2]),
        LIMIT=torch.finfo(key_cache.dtype).max if is_fp8 else None,
        num_warps=1,
    )
