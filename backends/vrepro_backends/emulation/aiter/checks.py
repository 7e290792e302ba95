"""What AITER asserts in its Python and checks in its C++. An error has AITER's own type and words.

Each check names the file of AITER that it was read in, and the versions in which it was found there.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from vrepro_backends import events
from vrepro_backends.patching import Function

from .table import FP8, IS_GFX950

F = TypeVar("F", bound=Function)
_BF16, _HALVES = torch.bfloat16, (torch.bfloat16, torch.float16)
# The head counts of the assembled decode kernels that need no schedule, by the types of queries and cache.
_UNSCHEDULED_HEADS = {("bf16", "bf16"): (8, 16, 32, 64, 128), ("fp8", "fp8"): (8, 16, 128)}


def read_in(file: str, versions: str = "0.1.16 to 0.1.20") -> Callable[[F], F]:
    def decorate(check: Any) -> Any:
        @functools.wraps(check)
        def cited(*args: Any, **kwargs: Any) -> None:
            try:
                check(*args, **kwargs)
            except (AssertionError, RuntimeError) as error:
                error.add_note(f"vrepro's stand-in raised this, as AITER {versions} does in {file}.")
                raise

        vars(cited).update(file=file, versions=versions)
        return cited

    return decorate


def asserts(condition: object, words: str) -> None:
    if not condition:
        raise AssertionError(words)


def native(condition: object, words: str) -> None:
    if not condition:
        raise RuntimeError(words)


@read_in("aiter/mla.py and csrc/py_itfs_cu/asm_mla.cu", "0.1.20")
def mla_decode(
    q: Tensor, kv_buffer: Tensor, max_seqlen_q: int, q_scale: Any, kv_scale: Any, work_meta_data: Any
) -> None:
    heads, kernel = q.shape[1], "mla_decode_stage1_asm_fwd"
    names = {_BF16: "bf16", FP8: "fp8", torch.uint8: "byte", torch.int8: "byte"}
    types = names.get(q.dtype, ""), names.get(kv_buffer.dtype, "")
    native(types[0] in ("bf16", "fp8"), f"{kernel}: unsupport Q dtype:{q.dtype}")
    native(types[1], f"{kernel}: unsupport KV dtype:{kv_buffer.dtype}")
    if work_meta_data is None:
        has_kernel = heads in _UNSCHEDULED_HEADS.get(types, ())
    else:
        takes_any = IS_GFX950 and types == ("bf16", "bf16")
        eight = (("fp8", "fp8"), 4) if IS_GFX950 else (("bf16", "bf16"), 2)
        fits = takes_any or heads in range(16, 129, 16) or (heads == 8 and (types, max_seqlen_q) == eight)
        asserts(fits, f"nhead={heads} and {max_seqlen_q=} not supported")
        has_kernel = not takes_any or heads >= 16 or heads * max_seqlen_q >= 64
    found = f"q_type:{types[0]} kv_type:{types[1]} gqa:{heads}"
    native(has_kernel, f"get_heuristic_kernel_mla: cannot get heuristic kernel! {found}")
    native(q.is_contiguous(), f"{kernel}:only support Q.is_contiguous() for now")
    has_scales = q_scale is not None and kv_scale is not None
    native(q.dtype != FP8 or has_scales, f"{kernel}: fp8 Q requires q_scale and kv_scale")


@read_in("aiter/ops/triton/gluon/mla_gluon.py", "0.1.20")
def mla_gluon(q_nope: Tensor, q_pe: Tensor | None, kv_c: Tensor, has_pe: bool = True) -> None:
    heads, width = q_nope.shape[-2:]
    asserts(IS_GFX950, "mla_gluon requires gfx950 (CDNA4), got gfx942")
    asserts(width == 512, f"mla_gluon requires head_dim_ckv=512, got {width}")
    if has_pe and q_pe is not None:
        asserts(q_pe.shape[-1] == 64, f"mla_gluon requires head_dim_kpe=64, got {q_pe.shape[-1]}")
    asserts(heads <= 96 or heads == 128, f"mla_gluon requires nhead <= 96 or nhead in (64,128), got {heads}")
    if heads in (64, 128):
        asserts(
            len(q_nope) % 64 == 0, f"mla_gluon[bh64] requires batch_size divisible by 64, got {len(q_nope)}"
        )
        asserts(kv_c.dtype == _BF16, f"kv_c/k_pe must be bf16, got {kv_c.dtype}")
    wanted = "kv_c.dtype in (bfloat16, float8_e4m3fn)"
    asserts(kv_c.dtype in (_BF16, FP8), f"mla_gluon[bh16*] requires {wanted}, got {kv_c.dtype}")
    asserts(q_nope.dtype == _BF16, f"q_nope/q_pe must be bf16, got {q_nope.dtype}")


@read_in("csrc/py_itfs_ck/mha_varlen_fwd_kernels.cu")
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, pages: Any
) -> None:
    native(k.dtype == q.dtype, "query and key must have the same dtype")
    native(v.dtype == q.dtype, "query and value must have the same dtype")
    for name, starts in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        native(starts is None or starts.dtype == torch.int32, f"{name} must have dtype int32")
    native(max(q.shape[-1], v.shape[-1]) <= 256, "CK only supports head dimension at most 256")
    sizes = "query, key, value, and out_ must have a head_size that is a multiple of 8"
    native(q.shape[-1] % 8 == 0 and v.shape[-1] % 8 == 0, sizes)
    native(q.shape[1] % k.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query")
    native(pages is None or k.shape[1] % 128 == 0, "Paged KV cache block size must be divisible by 128")


@read_in("aiter/ops/triton/attention/unified_attention.py")
def unified_attention(q: Tensor, causal: bool, sinks: Tensor | None) -> None:
    asserts(causal, "Only causal attention is supported")
    asserts(sinks is None or len(sinks) == q.shape[1], "Sinks must be num_query_heads size")


@read_in("aiter/ops/triton/attention/fp8_mqa_logits.py")
def mqa_logits(q: Tensor) -> None:
    asserts(q.shape[1].bit_count() == 1, "num q. heads should be power of 2.")
    asserts(q.shape[2].bit_count() == 1, "head size should be power of 2.")


@read_in("aiter/ops/triton/attention/pa_mqa_logits.py")
def paged_mqa_logits(kv_cache: Tensor, Preshuffle: bool, KVBlockSize: int, ChunkK: int) -> None:
    nests = ChunkK % KVBlockSize == 0 or KVBlockSize % ChunkK == 0
    asserts(nests, "assert ChunkK % KVBlockSize == 0 or KVBlockSize % ChunkK == 0")
    asserts(kv_cache.shape[1] == KVBlockSize, "assert block_Size == KVBlockSize")
    aligned = f"Preshuffle mode only supports KVBlockSize aligned to 16. Got {KVBlockSize=}"
    asserts(not Preshuffle or KVBlockSize % 16 == 0, aligned)


@read_in("csrc/kernels/topk_softmax_kernels_group.cu", "0.1.20")
def expert_groups(
    gating_output: Tensor, num_expert_group: int, topk_group: int, correction_bias: Any = None
) -> None:
    native(gating_output.stride(1) == 1, "gating_output last dimension must be contiguous")
    got = f"topk_grp={topk_group}, {num_expert_group=}"
    native(1 <= topk_group <= num_expert_group, f"topk_grp must be in [1, num_expert_group], but got {got}")
    native(num_expert_group in (1, 2, 4, 8), f"Unsupported num_expert_group: {num_expert_group}")
    if correction_bias is not None and num_expert_group in (2, 4):
        events.unchecked(
            "By its source, AITER's biased_grouped_topk scores 2 or 4 groups wrongly. Its stand-in does not."
        )


@read_in("aiter/fused_moe.py")
def fused_moe(w1: Tensor, w2: Tensor, dtype: torch.dtype) -> None:
    # Packed weights have fewer columns than values, by the same factor in both.
    inner = w2.shape[2] * (w2.shape[1] // w1.shape[2])
    fits = len(w1) == len(w2) and w1.shape[1] in (inner, 2 * inner)
    asserts(fits, f"Invalid MoE weight: {w1.shape=} {w2.shape=}")
    asserts(dtype in _HALVES, f"Fused_moe unsupported out dtype: {dtype}")


@read_in("aiter/ops/gemm_op_a8w8.py and csrc/ck_gemm_a8w8_bpreshuffle", "0.1.20")
def scaled_gemm(x: Tensor, w: Tensor, dtype: torch.dtype) -> None:
    asserts(dtype in _HALVES, f"Output {dtype=} is currently not supported in gemm_a8w8")
    native(x.dtype == w.dtype, "Weights and activations should have the same dtype!")
    asserts(w.dtype == FP8, f"gemm_a8w8 only support fp8 now, which on this GPU is {FP8}")
    sizes = f"WQ K={w.shape[1]}, XQ K={x.shape[1]}"
    native(w.shape[1] >= x.shape[1], f"gemm_a8w8_bpreshuffle requires WQ K >= XQ K, got {sizes}")


@read_in("aiter/ops/quant.py")
def quantized_groups(group_size: int) -> None:
    asserts(group_size in (32, 64, 128), f"unsupported group size {group_size=}, only support [32, 64, 128]")


@read_in("aiter/ops/quant.py", "0.1.20")
def mx_groups(x: Tensor) -> None:
    asserts(x.shape[-1] % 32 == 0, f"n={x.shape[-1]} must be divisible by 32")


@read_in("aiter/ops/shuffle.py")
def weight_tiles(rows: int, columns: int, layout: tuple[int, int]) -> None:
    for size, tile in ((rows, layout[0]), (columns, 2 * layout[1])):
        asserts(size % tile == 0, f"{size} % {tile} == {size % tile}")


@read_in("aiter/ops/shuffle.py")
def scale_matrix(src: Tensor | None) -> None:
    asserts(src is None or src.dtype == torch.float32 or src.dim() == 2, "scale must be a 2D tensor")
