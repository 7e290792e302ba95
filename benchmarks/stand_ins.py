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

os.environ.setdefault("VREPRO_DESCRIBE", "MI355X")

import torch
import triton
from nvidia_peers import fit_aiter_to_nvidia

from vrepro_backends.described.stand_ins import FP8, aiter_attention, aiter_indexer, aiter_moe
from vrepro_backends.ops import index_cache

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
