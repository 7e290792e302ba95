"""vLLM's extensible KV cache is a view over reserved addresses, of which only the first blocks have memory.

An op that copies or scans the whole cache therefore faults. Here it would do so in a child process.
"""

import ctypes
import importlib
import math
import mmap
import multiprocessing
import signal

import pytest
import torch

from vrepro_backends.ops import index_cache, key_pools
from vrepro_backends.ops.triton.target import INTERPRETED

BLOCKS, MAPPED, LAYERS = 4096, 3, 2


def reserved(dtype, *block):
    """One layer's view, in a layout where layers share a block."""
    block_bytes = LAYERS * math.prod(block) * dtype.itemsize
    memory = torch.frombuffer(mmap.mmap(-1, BLOCKS * block_bytes), dtype=dtype)
    mapped = -(-MAPPED * block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    rest = ctypes.c_void_p(memory.data_ptr() + mapped), ctypes.c_size_t(memory.nbytes - mapped)
    assert ctypes.CDLL(None).mprotect(*rest, 0) == 0
    return memory.view(BLOCKS, LAYERS, *block)[:, 1]


def exit_code_of(work):
    def alone():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        work()

    child = multiprocessing.get_context("fork").Process(target=alone)
    child.start()
    child.join()
    return child.exitcode


def serve_a_step(package, dtype):
    attention, indexer, paging, sparse_mla = (
        importlib.import_module(f"vrepro_backends.{package}.{name}")
        for name in ("attention", "indexer", "paging", "sparse_mla")
    )
    slots, table = torch.tensor([32, 33, 34, -1]), torch.tensor([[1, 2, 0]], dtype=torch.int32)
    sequences = table, torch.tensor([0, 3], dtype=torch.int32), torch.tensor([19], dtype=torch.int32)
    q = torch.randn(4, 2, 64).bfloat16()

    caches = reserved(dtype, 2, 16, 128).transpose(1, 2).split(64, dim=-1)
    paging.write_kv(q, q, *caches, slots)
    latents = reserved(dtype, 16, 64)
    for decode_tokens in (0, 4):
        attention.paged_attention(q, *caches, *sequences, 0.1, decode_tokens=decode_tokens)
        attention.paged_mla(q, latents, *sequences, 0.1, 32, decode_tokens=decode_tokens)
    sparse_mla.sparse_mla(q, latents, slots.int().repeat(4, 1), 0.1, 32)

    cache, (index_q, scales) = reserved(torch.uint8, 16, 68), index_cache.quantize(q)
    index_cache.write_keys(cache, slots, index_q[:, 0], scales[:, 0], True)
    index_cache.read_keys(cache, slots[:3], True)
    lengths, out = torch.tensor([17, 18, 19, 0]).int(), torch.empty(4, 8, dtype=torch.int32)
    indexer.paged_indexer_topk(
        index_q, cache, scales, lengths, table.repeat(4, 1), torch.empty(4, 48), out, True
    )

    ring = reserved(torch.bfloat16, 2, 16, 64)[:, 0]
    key_pools.pool_members(torch.tensor([1]), q[:, 0], ring, slots, 4)
    key_pools.remember(q[:, 0], ring, slots)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=["bf16", "fp8"])
@pytest.mark.parametrize("package", ["ops", "ops.triton"])
def test_the_ops_touch_only_the_blocks_in_use(package, dtype):
    if package == "ops.triton" and not INTERPRETED:
        pytest.skip("needs TRITON_INTERPRET=1")
    assert exit_code_of(lambda: serve_a_step(package, dtype)) == 0


def test_a_copy_of_the_whole_cache_would_fault():
    assert exit_code_of(lambda: reserved(torch.bfloat16, 16, 64).flatten(0, 1)) == -signal.SIGSEGV
