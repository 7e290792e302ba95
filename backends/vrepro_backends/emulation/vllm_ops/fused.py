"""vLLM's compiled ops that norm, rotate and cache in one pass, for DeepSeek-V4 and MiniMax-M3."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vrepro_backends.ops.paging import as_bits, to_fp8, writable, write_slots
from vrepro_backends.ops.quantization import E8M0_BIAS

from ..aiter.table import FP8, IS_GFX950
from ..memory_check import indices as check
from ..rows import like, require
from .cache import is_fp8
from .rotary import rotated, with_rotated_end
from .table import OPS

# A row of DeepSeek-V4's cache: fp8 values in groups with a power of two each, then the rotary part in bf16.
_PLAIN, _ROTARY, _GROUP = 448, 64, 64
_ROW_BYTES, _SCALE_BYTES = _PLAIN + 2 * _ROTARY, 8
_LARGEST = 448.0 if IS_GFX950 else 224.0
_HEAD = 128  # MiniMax-M3's


def _angles(kernel: str, cos_sin_cache: Tensor, positions: Tensor) -> Tensor:
    check.inside(kernel, "position", positions, len(cos_sin_cache), cos_sin_cache)
    return cos_sin_cache[positions]


@OPS.computes("_C", writes="k_cache")
def fused_deepseek_v4_kv_rope_insert(
    kv: Tensor,
    k_cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    block_size: int,
    fp8_scale: Tensor | None = None,
    kv_mxfp8: bool = False,
) -> None:
    """A block holds all its rows, and then their scales."""
    kernel = "fused_deepseek_v4_kv_rope_insert"
    require(k_cache.dtype == torch.uint8 and not kv_mxfp8, f"{kernel} with a cache other than fp8_ds_mla")
    check.slots_to_write(kernel, slots, kv, k_cache, block_size)
    angles = _angles(kernel, cos_sin_cache, positions[: len(slots)])
    rows = with_rotated_end(kv[: len(slots), None], angles)[:, 0].to(kv.dtype)
    groups = rows[:, :_PLAIN].float().unflatten(1, (-1, _GROUP))
    exponents = (groups.abs().amax(dim=2).clamp(min=1e-4) / _LARGEST).log2().ceil()
    values = as_bits(to_fp8(groups, exponents.exp2()[..., None], FP8)).flatten(1)
    data = torch.cat([values, rows[:, _PLAIN:].contiguous().view(torch.uint8)], dim=1)
    scales = F.pad((exponents + E8M0_BIAS).clamp(0, 255).to(torch.uint8), (0, 1))
    blocks, end = k_cache.view(len(k_cache), -1), block_size * _ROW_BYTES
    for part, stored in ((blocks[:, :end], data), (blocks[:, end : end + block_size * _SCALE_BYTES], scales)):
        stored, places = writable(stored, slots)
        part.unflatten(1, (block_size, -1))[places // block_size, places % block_size] = stored


@OPS.computes("_C", writes="k_cache", shape=lambda q, padded_heads: like(q, len(q), padded_heads, q.shape[2]))
def fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
    q: Tensor,
    kv: Tensor,
    k_cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    padded_heads: int,
    eps: float,
    block_size: int,
    norms_q: bool = True,
    kv_mxfp8: bool = False,
    rotates_q: bool = True,
    is_q_interleaved: bool = False,
) -> Tensor:
    require(rotates_q and not is_q_interleaved, "DeepSeek-V4's queries in another layout")
    fused_deepseek_v4_kv_rope_insert(kv, k_cache, slots, positions, cos_sin_cache, block_size, None, kv_mxfp8)
    heads = F.rms_norm(q.float(), q.shape[-1:], eps=eps) if norms_q else q
    heads = with_rotated_end(heads, _angles("fused_deepseek_v4_qnorm_rope", cos_sin_cache, positions))
    return F.pad(heads, (0, 0, 0, padded_heads - q.shape[1])).to(q.dtype)


@OPS.computes("_C", writes="qkv kv_cache index_cache q_out index_q_out q_fp8_out")
def fused_minimax_m3_qknorm_rope_kv_insert(
    qkv: Tensor,
    q_norm_weight: Tensor,
    k_norm_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    num_heads: int,
    num_kv_heads: int,
    rotary_dim: int,
    eps: float,
    index_q_norm_weight: Tensor | None,
    index_k_norm_weight: Tensor | None,
    num_index_heads: int,
    slots: Tensor | None,
    index_slots: Tensor | None,
    kv_cache: Tensor | None,
    index_cache: Tensor | None,
    block_size: int,
    q_out: Tensor | None,
    index_q_out: Tensor | None,
    kv_cache_dtype: str,
    skip_index_branch: bool = False,
    q_fp8_out: Tensor | None = None,
    q_fp8_scale: float = 1.0,
    kv_k_scale: Tensor | None = None,
    kv_v_scale: Tensor | None = None,
    write_qkv: bool = True,
) -> None:
    """`qkv` holds the heads of q, k and v, and in a sparse layer then the indexer's queries and its key."""
    kernel = "fused_minimax_m3_qknorm_rope_kv_insert"
    require(q_fp8_out is None, f"{kernel} with queries in fp8")
    require(len(q_norm_weight) == _HEAD, f"{kernel} with heads of {len(q_norm_weight)}")
    angles = _angles(kernel, cos_sin_cache, positions)[:, :rotary_dim]
    counts = [num_heads, num_kv_heads, num_kv_heads, num_index_heads, min(num_index_heads, 1)]
    q, k, v, index_q, index_k = qkv.unflatten(1, (-1, _HEAD)).split(counts, dim=1)

    def prepare(heads: Tensor, weight: Tensor, out: Tensor | None = None) -> None:
        normed = F.rms_norm(heads.float(), (_HEAD,), weight.float() + 1, eps)
        (heads if out is None else out.view(heads.shape)).copy_(rotated(normed, angles, False))

    prepare(q, q_norm_weight, q_out)
    prepare(k, k_norm_weight)
    if kv_cache is not None and slots is not None:  # It is [blocks, heads, block size, k and v].
        rows = torch.cat([k, v], dim=2)
        check.slots_to_write(kernel, slots, rows, kv_cache, block_size)
        rows = as_bits(to_fp8(rows, 1.0, FP8)) if is_fp8(kv_cache_dtype) else rows
        write_slots(as_bits(kv_cache).transpose(1, 2), slots, rows)
    if index_q_norm_weight is None or index_k_norm_weight is None or skip_index_branch:
        return
    prepare(index_q, index_q_norm_weight, index_q_out)
    prepare(index_k, index_k_norm_weight)
    index_slots = slots if index_slots is None else index_slots
    if index_cache is not None and index_slots is not None:
        rows = index_k[:, 0]
        check.slots_to_write(kernel, index_slots, rows, index_cache, index_cache.shape[1])
        rows = as_bits(to_fp8(rows, 1.0, FP8)) if index_cache.element_size() == 1 else rows
        write_slots(as_bits(index_cache), index_slots, rows)
