"""Compile every kernel for a GPU that is not there, and print what was compiled as JSON.

The ops are called as a model calls them, on tensors without data, so the variants are the real ones.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from vrepro_backends.ops.triton import indexer
from vrepro_backends.ops.triton.attention import paged_attention, paged_mla
from vrepro_backends.ops.triton.paging import write_kv
from vrepro_backends.ops.triton.routing import grouped_topk
from vrepro_backends.ops.triton.sparse_mla import sparse_mla

BF16 = torch.bfloat16
# The target, its shared memory, its compute units and its fp8 format.
GPUS = {
    "gfx950": (GPUTarget("hip", "gfx950", 64), 160 << 10, 256, torch.float8_e4m3fn),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10, 304, torch.float8_e4m3fnuz),
}
# Tokens, keys and slots a query. After the first, each is a size that Triton would specialise on.
SIZES = [(16_384, 20_480, 2048), (1, 1, 1), (7, 333, 75), (64, 131_072, 2048), (1024, 8192, 2048)]


def compile_instead_of_launching(target, shared_bytes, units):
    """Returns the mapping that collects each compiled kernel by its hash."""
    properties = {"max_shared_mem": shared_bytes, "multiprocessor_count": units}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            utils=SimpleNamespace(get_device_properties=lambda device: properties),
        )
    )
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return compiled


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def cache_of(dtype, layers, *block):
    """With several layers it is strided, as when layers share a block."""
    return empty(dtype, 100_000, layers, *block)[:, -1]


def sequences(tokens, keys):
    requests = min(tokens, 256)
    table = empty(torch.int32, requests, -(-keys // 16))
    return table, empty(torch.int32, requests + 1), empty(torch.int32, requests)


def call_mla(dtype, heads, layers, tokens, keys, top_k):
    slots, scale = empty(torch.int32, tokens, top_k), empty(torch.float32, 1)
    for dim in (512, 576):
        q, cache = empty(BF16, tokens, heads, dim), cache_of(dtype, layers, 16, dim)
        sparse_mla(q, cache, slots, 0.1, kv_scale=scale)
    rows, caches = (part[..., None, :].split([512, 64], dim=-1) for part in (q[:, 0], cache))
    write_kv(*rows, *caches, empty(torch.int64, tokens), scale, scale)
    for decode_tokens in (None, tokens):  # with more tokens than requests, those are drafts
        paged_mla(q, cache, *sequences(tokens, keys), 0.1, decode_tokens=decode_tokens)


def call_dense(dtype, groups, dim, layers, tokens, keys, **options):
    q, rows = empty(BF16, tokens, 8, dim), empty(BF16, tokens, groups, dim)
    caches = cache_of(dtype, layers, groups, 16, 2 * dim).transpose(1, 2).split(dim, dim=-1)
    write_kv(rows, rows, *caches, empty(torch.int64, tokens))
    for decode_tokens in (None, tokens):
        paged_attention(q, *caches, *sequences(tokens, keys), 0.1, decode_tokens=decode_tokens, **options)


def call_other_layers(fp8, tokens, keys, top_k):
    """The pairings that `call_every_op` leaves out, and the widest heads."""
    call_mla(BF16, 8, 3, tokens, keys, top_k)
    call_mla(fp8, 16, 1, tokens, keys, top_k)
    call_dense(fp8, 1, 128, 1, tokens, keys)
    call_dense(BF16, 4, 256, 1, tokens, keys, window=1024, soft_cap=50.0)


def call_every_op(fp8, tokens, keys, top_k):
    call_mla(BF16, 16, 1, tokens, keys, top_k)
    call_mla(fp8, 8, 3, tokens, keys, top_k)
    call_dense(BF16, 1, 128, 3, tokens, keys)
    call_dense(fp8, 2, 64, 3, tokens, keys, window=128, soft_cap=30.0, sinks=empty(BF16, 8))

    slots, rows = empty(torch.int32, tokens, top_k), empty(torch.int32, tokens)
    q, weights = empty(fp8, tokens, 32, 128), empty(torch.float32, tokens, 32)
    indexer.indexer_topk(q, empty(fp8, keys, 128), empty(torch.float32, keys), weights, rows, rows, slots)
    indexer.indexer_topk(
        q, empty(torch.uint8, keys, 64), empty(torch.uint8, keys, 4), weights, rows, rows, slots
    )
    table, workspace = empty(torch.int32, tokens, -(-keys // 64)), empty(torch.float32, 511, 2**20)
    for key_bytes, layers in ((132, 3), (68, 1)):
        cache = cache_of(torch.uint8, layers, 64, key_bytes)
        indexer.paged_indexer_topk(q, cache, weights, rows, table, workspace, slots, shuffled=True)

    grouped_topk(empty(torch.float32, tokens, 256), 8, 8, 4, bias=empty(torch.float32, 256), shared_experts=1)


def main():
    target, shared_bytes, units, fp8 = GPUS[sys.argv[1]]
    compiled = compile_instead_of_launching(target, shared_bytes, units)
    call = {"every-op": call_every_op, "other-layers": call_other_layers}[sys.argv[2]]
    call(fp8, *SIZES[0])
    warm = set(compiled)
    for size in SIZES[1:]:
        call(fp8, *size)
    kernels = [
        {
            "name": kernel.name,
            "shared_bytes": kernel.metadata.shared,
            "binary_bytes": len(kernel.kernel),
            "spilled": sum(map(int, re.findall(r"vgpr_spill_count: +(\d+)", kernel.asm["amdgcn"]))),
            "late": key not in warm,
        }
        for key, kernel in compiled.items()
    ]
    print(json.dumps({"shared_limit": shared_bytes, "kernels": kernels}))


if __name__ == "__main__":
    main()
