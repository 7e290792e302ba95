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
from vrepro_backends.ops.triton.routing import grouped_topk
from vrepro_backends.ops.triton.sparse_mla import sparse_mla

# The target, its shared memory, its compute units and its fp8 format.
GPUS = {
    "gfx950": (GPUTarget("hip", "gfx950", 64), 160 << 10, 256, torch.float8_e4m3fn),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10, 304, torch.float8_e4m3fnuz),
}
# Tokens, keys and slots a query. After the first, each is a size that Triton would specialise on.
SIZES = [(16_384, 20_480, 2048), (1, 1, 1), (7, 333, 75), (64, 131_072, 2048)]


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


def call_every_op(fp8, tokens, keys, top_k):
    slots, rows = empty(torch.int32, tokens, top_k), empty(torch.int32, tokens)
    for dim in (576, 512):
        for dtype in (torch.bfloat16, fp8):
            q, cache = empty(torch.bfloat16, tokens, 16, dim), empty(dtype, 100_000, 64, dim)
            sparse_mla(q, cache, slots, 0.1, kv_scale=empty(torch.float32, 1))

    q, weights = empty(fp8, tokens, 32, 128), empty(torch.float32, tokens, 32)
    indexer.indexer_topk(q, empty(fp8, keys, 128), empty(torch.float32, keys), weights, rows, rows, slots)
    indexer.indexer_topk(
        q, empty(torch.uint8, keys, 64), empty(torch.uint8, keys, 4), weights, rows, rows, slots
    )
    table, workspace = empty(torch.int32, tokens, -(-keys // 64)), empty(torch.float32, 511, 2**20)
    for key_bytes in (132, 68):
        cache = empty(torch.uint8, 100_000, 64, key_bytes)
        indexer.paged_indexer_topk(q, cache, weights, rows, table, workspace, slots, shuffled=True)

    grouped_topk(empty(torch.float32, tokens, 256), 8, 8, 4, bias=empty(torch.float32, 256), shared_experts=1)


def main():
    target, shared_bytes, units, fp8 = GPUS[sys.argv[1]]
    compiled = compile_instead_of_launching(target, shared_bytes, units)
    call_every_op(fp8, *SIZES[0])
    warm = set(compiled)
    for size in SIZES[1:]:
        call_every_op(fp8, *size)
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
