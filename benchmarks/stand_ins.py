"""Compare the described GPU's AITER stand-ins with those Triton kernels of AITER that run on an NVIDIA GPU.

    PYTHONPATH=backends:AITER_CHECKOUT python benchmarks/stand_ins.py [--json]

Exits with 1 if a stand-in differs from its kernel, or a kernel does not run.
"""

import argparse
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

os.environ.setdefault("VREPRO_EMULATION", '{"gpu": "MI355X", "mode": "cuda"}')

import torch
import triton
from nvidia_peers import fit_aiter_to_nvidia

from vrepro_backends.emulation.aiter import attention as aiter_attention
from vrepro_backends.emulation.aiter import gemm as aiter_gemm
from vrepro_backends.emulation.aiter import indexer as aiter_indexer
from vrepro_backends.emulation.aiter import moe as aiter_moe
from vrepro_backends.emulation.aiter import quant as aiter_quant
from vrepro_backends.emulation.aiter.table import FP8
from vrepro_backends.ops import index_cache
from vrepro_backends.ops.quantization import dequantize, dequantize_mxfp4, quantize_fp8, quantize_mxfp4

LARGEST_DIFFERENCE = 1e-2

Pair = tuple[torch.Tensor, torch.Tensor]  # the stand-in's output, then AITER's


def aiter(name: str) -> ModuleType:
    return importlib.import_module(f"aiter.ops.triton.{name}")


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape).bfloat16()


def integers(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def prefill_logits() -> Pair:
    starts = torch.randint(300, (70,), dtype=torch.int32)
    ends = starts + torch.randint(400, (70,), dtype=torch.int32)
    keys = index_cache.quantize(noise(700, 128), FP8)
    inputs = (noise(70, 32, 128).to(FP8), *keys, torch.randn(70, 32), starts, ends)
    return aiter_indexer.fp8_mqa_logits(*inputs), aiter("attention.fp8_mqa_logits").fp8_mqa_logits(*inputs)


def paged_logits(block: int, next_n: int, *, by_head: bool = False) -> Pair:
    lengths, longest, heads = integers(next_n, 200, 777), 1024, 32
    cache = torch.zeros(3 * longest // block, block, 132, dtype=torch.uint8)
    keys = index_cache.quantize(noise(3 * longest, 128), FP8)
    index_cache.write_keys(cache, torch.arange(3 * longest), *keys, False)
    table = torch.randperm(len(cache), dtype=torch.int32).view(3, -1)
    inputs = (noise(3, next_n, heads, 128).to(FP8), cache[:, :, None], torch.randn(3 * next_n, heads))
    name = "deepgemm_fp8_paged_mqa_logits" + "_stage1" * by_head
    options = {"ChunkQ": heads} if by_head else {"KVBlockSize": block}
    outputs = torch.full((2, *[heads] * by_head, 3 * next_n, longest), 0.01)  # shows what is left unwritten
    for module, out in zip((aiter_indexer, aiter("attention.pa_mqa_logits")), outputs, strict=True):
        getattr(module, name)(*inputs, out, lengths, table, longest, **options)
    return outputs[0], outputs[1]


def gathered_keys_and_values(dtype: torch.dtype) -> Pair:
    starts, slots = integers(0, 1, 40, 130), torch.randperm(300, dtype=torch.int32)[:130]
    inputs = (noise(300, 1, 576).to(dtype), torch.tensor([0.5]), starts, slots, starts)
    weight = noise(4 * 256, 512) / 16
    outputs = []
    for module in (aiter_attention, aiter("gather_kv_b_proj")):
        keys, values = noise(130, 4, 192), noise(130, 4, 128)
        module.gather_kv_b_proj(*inputs, weight, None, keys, values)
        outputs.append(torch.cat([keys, values], dim=-1))
    return outputs[0], outputs[1]


def ragged_attention(*, causal: bool, log_sum_exp: bool = False) -> Pair:
    inputs = (noise(100, 8, 128), noise(300, 2, 128), noise(300, 2, 128))
    starts = (integers(0, 1, 31, 100), integers(0, 90, 120, 300))
    options = {"max_seqlen_q": 69, "max_seqlen_k": 180, "causal": causal, "return_lse": True}
    tiles = {"BLOCK_M": 64, "BLOCK_N": 32, "PRELOAD_V": False, "num_warps": 4, "num_stages": 1}
    ours = aiter_attention.flash_attn_varlen_func(*inputs, *starts, **options)
    theirs = aiter("attention.mha").flash_attn_varlen_func(*inputs, *starts, **options, config=tiles)
    # The Triton form has a row a token; vLLM calls the compiled one, which has a row a head.
    return (ours[1], theirs[1].T) if log_sum_exp else (ours[0], theirs[0])


def sparse_attention() -> Pair:
    q, cache, counts = noise(3, 16, 576), noise(8, 64, 1, 576), integers(1, 70, 128)
    slots = torch.rand(3, 512).argsort()[:, :128].int()
    slots.masked_fill_(torch.arange(128) >= counts[:, None], -1)
    ours, theirs, rows = noise(3, 16, 512), noise(3, 16, 512), integers(0, 1, 2, 3)
    lists = (integers(0, *counts.cumsum(0).tolist()), slots[slots >= 0], integers(1, 1, 1))
    aiter_attention.mla_decode_fwd(q, cache.view(-1, 1, 1, 576), ours, rows, *lists, 1, sm_scale=0.07)
    table = torch.arange(8, dtype=torch.int32).repeat(3, 1)
    aiter("attention.unified_attention_sparse_mla").unified_attention_sparse_mla(
        q, cache, theirs, rows, 1, integers(512, 512, 512), 512, 0.07, slots, table, 512
    )
    return ours, theirs


def routing(*, biased: bool) -> Pair:
    logits, bias = torch.randn(96, 256), torch.randn(256) / 8 if biased else None
    weights, ids = torch.empty(96, 8), torch.empty(96, 8, dtype=torch.int32)
    if bias is None:
        aiter_moe.grouped_topk(logits, weights, ids, 8, 4, True, True, 2.5)
    else:
        aiter_moe.biased_grouped_topk(logits, bias, weights, ids, 8, 4, True, 2.5)
    how = {"score_mode": "sigmoid" if biased else "softmax", "bias": bias, "routed_scaling_factor": 2.5}
    their_weights, their_ids, _ = aiter("moe.moe_routing.topk").grouped_topk(
        logits, 8, 8, 4, renorm=True, **how
    )
    table = torch.zeros_like(logits)
    return table.scatter(1, ids.long(), weights), table.scatter(1, their_ids.long(), their_weights)


def both(
    stand_ins: ModuleType,
    name: str,
    *inputs: Any,
    read: Callable[[Any], torch.Tensor] = torch.Tensor.float,
    only_theirs: dict[str, Any] | None = None,
    **options: Any,
) -> Pair:
    """Calls the function `name` of both sides alike, AITER's with its tile sizes for gfx950."""
    module, _, function = name.rpartition(".")
    theirs = getattr(aiter(module), function)
    with mock.patch.object(aiter("utils._triton.arch_info"), "_CACHED_ARCH", "gfx950"):
        their_output = theirs(*inputs, **options, **only_theirs or {})
    return read(getattr(stand_ins, function)(*inputs, **options)), read(their_output)


def uneven(*shape: int) -> torch.Tensor:
    """Rows and columns of many sizes, so that a scale in the wrong place shows."""
    return (noise(*shape) * torch.randn(shape[-1]).exp() * torch.randn(*shape[:-1], 1).exp()).bfloat16()


def large(*shape: int) -> torch.Tensor:
    """AITER's MXFP4 quantizer casts a negative exponent to a byte, which wraps on AMD but not on NVIDIA."""
    return uneven(*shape) * 4096


def fp8_product(name: str, x_block: tuple[int, int], w_block: tuple[int, int], **theirs: Any) -> Pair:
    x, x_scales = quantize_fp8(uneven(70, 512), x_block, FP8)
    w, w_scales = quantize_fp8(uneven(384, 512), w_block, FP8)
    return both(aiter_gemm, f"gemm.basic.{name}.{name}", x, w, x_scales, w_scales, only_theirs=theirs)


def fp4_product() -> Pair:
    (x, x_scales), (w, w_scales) = quantize_mxfp4(uneven(70, 512)), quantize_mxfp4(uneven(384, 512))
    return both(aiter_gemm, "gemm.basic.gemm_afp4wfp4.gemm_afp4wfp4", x, w, x_scales, w_scales)


def batched_fp8_product() -> Pair:
    name = "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"
    inputs = uneven(16, 20, 512), noise(16, 128, 512).to(FP8), torch.tensor(0.3)
    return both(aiter_gemm, f"gemm.batched.{name}.{name}", *inputs, transpose_bm=True)


def batched_fp4_product() -> Pair:
    inputs = large(16, 20, 512), *quantize_mxfp4(uneven(16, 128, 512))
    return both(aiter_gemm, "gemm.batched.batched_gemm_a16wfp4.batched_gemm_a16wfp4", *inputs)


def fp4_quantizer() -> Pair:
    name = "quant.quant.dynamic_mxfp4_quant"
    return both(aiter_quant, name, large(70, 512), read=lambda packed: dequantize_mxfp4(*packed))


def fp8_quantizer(ours: str, theirs: str, scales: int) -> Pair:
    x, outputs = uneven(70, 512), []
    for quantize in (getattr(aiter_quant, ours), getattr(aiter("quant.quant"), theirs)):
        out, scale = (
            torch.empty_like(x, dtype=FP8),
            torch.full((scales, 1), 0.0 if "dynamic" in ours else 1.5),
        )
        quantize(out, x, scale)
        outputs.append(dequantize(out, scale))
    return outputs[0], outputs[1]


def norm_with_residual() -> Pair:
    x, residual, weight = uneven(70, 512), uneven(70, 512), noise(512)
    outputs = noise(2, 2, 70, 512)
    for module, (out, total) in zip((aiter_quant, aiter("normalization.rmsnorm")), outputs, strict=True):
        module.rmsnorm2d_fwd_with_add(out, x, residual, total, weight, 1e-5)
    return outputs[0], outputs[1]


def fused_norm(name: str, read: Callable[[Any], torch.Tensor], *scale: torch.Tensor, **options: Any) -> Pair:
    return both(aiter_quant, name, uneven(70, 512), noise(512), 1e-5, *scale, read=read, **options)


def in_groups(quantized: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return dequantize(*quantized, (1, 128))


def fused_activation() -> Pair:
    name = "activation.act_mul_and_fp8_group_quant"
    return both(aiter_quant, name, uneven(70, 1024), "silu", 128, FP8, read=in_groups)


def paged_attention(queries: tuple[int, ...], window: int = 0, *, sinks: bool = False) -> Pair:
    starts, lengths = integers(0, *queries).cumsum(0).int(), integers(90, 200, 700)
    inputs = noise(sum(queries), 8, 64), noise(144, 16, 2, 64), noise(144, 16, 2, 64)
    options = {
        "max_seqlen_q": max(queries),
        "seqused_k": lengths,
        "max_seqlen_k": 700,
        "softmax_scale": 0.125,
        "causal": True,
        "window_size": (window - 1, 0 if window else -1),
        "block_table": torch.randperm(144, dtype=torch.int32).view(3, -1),
        "softcap": 0,
        "sinks": torch.randn(8) + 4 if sinks else None,
    } | dict.fromkeys(("q_descale", "k_descale", "v_descale"))
    outputs = noise(2, *inputs[0].shape)
    for module, out in zip((aiter_attention, aiter("attention.unified_attention")), outputs, strict=True):
        module.unified_attention(*inputs, out, starts, **options)
    return outputs[0], outputs[1]


CASES: dict[str, Callable[[], Pair]] = {
    "fp8_mqa_logits": prefill_logits,
    "deepgemm_fp8_paged_mqa_logits, blocks of 1": partial(paged_logits, 1, 1),
    "deepgemm_fp8_paged_mqa_logits, blocks of 64, 3 tokens": partial(paged_logits, 64, 3),
    "deepgemm_fp8_paged_mqa_logits_stage1": partial(paged_logits, 1, 2, by_head=True),
    "gather_kv_b_proj": partial(gathered_keys_and_values, torch.bfloat16),
    "gather_kv_b_proj, fp8 cache": partial(gathered_keys_and_values, FP8),
    "flash_attn_varlen_func": partial(ragged_attention, causal=False),
    "flash_attn_varlen_func, causal": partial(ragged_attention, causal=True),
    "flash_attn_varlen_func, log-sum-exp": partial(ragged_attention, causal=True, log_sum_exp=True),
    "mla_decode_fwd": sparse_attention,
    "biased_grouped_topk": partial(routing, biased=True),
    "grouped_topk": partial(routing, biased=False),
    "gemm_a8w8": partial(fp8_product, "gemm_a8w8", (1, 512), (1, 512)),
    "gemm_a8w8_blockscale": partial(
        fp8_product, "gemm_a8w8_blockscale", (1, 128), (128, 128), backend="triton"
    ),
    "gemm_afp4wfp4": fp4_product,
    "batched_gemm_a8w8": batched_fp8_product,
    "batched_gemm_a16wfp4": batched_fp4_product,
    "dynamic_mxfp4_quant": fp4_quantizer,
    "static_per_tensor_quant": partial(
        fp8_quantizer, "static_per_tensor_quant", "static_per_tensor_quant_fp8_i8", 1
    ),
    "dynamic_per_tensor_quant": partial(
        fp8_quantizer, "dynamic_per_tensor_quant", "dynamic_per_tensor_quant_fp8_i8", 1
    ),
    "dynamic_per_token_scaled_quant": partial(
        fp8_quantizer, "dynamic_per_token_scaled_quant", "dynamic_per_token_quant_fp8_i8", 70
    ),
    "rms_norm": partial(fused_norm, "normalization.rmsnorm.rms_norm", torch.Tensor.float),
    "rmsnorm2d_fwd_with_add": norm_with_residual,
    "fused_add_rmsnorm_pad": partial(
        fused_norm,
        "normalization.fused_add_rmsnorm_pad.fused_add_rmsnorm_pad",
        torch.Tensor.float,
        x_pad_to_multiple=384,
    ),
    "fused_rms_fp8_group_quant": partial(
        fused_norm,
        "quant.fused_fp8_quant.fused_rms_fp8_group_quant",
        lambda out: in_groups(out[0]),
        dtype_quant=FP8,
    ),
    "fused_rms_fp8_per_tensor_static_quant": lambda: fused_norm(
        "quant.fused_fp8_quant.fused_rms_fp8_per_tensor_static_quant",
        lambda out: out[0].float(),
        torch.tensor([0.1]),
        dtype_quant=FP8,
    ),
    "act_mul_and_fp8_group_quant": fused_activation,
    "unified_attention, decode": partial(paged_attention, (1, 1, 1)),
    "unified_attention, decode with sinks": partial(paged_attention, (1, 1, 1), sinks=True),
    "unified_attention, a window and sinks": partial(paged_attention, (1, 30, 70), 16, sinks=True),
}


def difference(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """As a share of the norm; 1 if they mask other places."""
    seen = theirs != -torch.inf
    if not torch.equal(seen, ours != -torch.inf):
        return 1.0
    ours, theirs = ours[seen].double(), theirs[seen].double()
    return float((ours - theirs).norm() / theirs.norm())


def compare(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    try:
        found = difference(*CASES[name]())
    except Exception as error:  # whatever another revision of AITER raises, the other rows still count
        return {"name": name, "agrees": False, "error": f"{type(error).__name__}: {error}"}
    return {"name": name, "agrees": found <= LARGEST_DIFFERENCE, "difference": found}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available() or torch.version.hip:
        parser.error("this needs an NVIDIA GPU")
    if not importlib.util.find_spec("aiter"):
        parser.error("AITER is not on the Python path; add a checkout of it to PYTHONPATH")
    fit_aiter_to_nvidia()
    torch.set_default_device("cuda")
    rows, card = list(map(compare, CASES)), torch.cuda.get_device_name()
    if options.json:
        print(json.dumps({"card": card, "rows": rows}, indent=1))
    else:
        print(f"{card}, torch {torch.__version__}, Triton {triton.__version__}")
        for row in rows:
            print(f"{row['name']:56}", row.get("error") or f"{row['difference']:.1e}")
    return 0 if all(row["agrees"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
