"""A captured graph of all the kernels follows its inputs when they change."""

import torch

from tests.backends.triton.support import DEVICE, FP8, ints, needs_gpu, poisoned, randn
from vrepro_backends.ops import index_cache
from vrepro_backends.ops.triton import indexer
from vrepro_backends.ops.triton.routing import grouped_topk
from vrepro_backends.ops.triton.sparse_mla import sparse_mla


@needs_gpu
def test_replay_equals_eager_on_new_lengths_and_values():
    keys, scales = index_cache.quantize(randn(4096, 128), FP8)
    cache = torch.zeros(64, 64, 132, dtype=torch.uint8, device=DEVICE)
    index_cache.write_keys(cache, torch.arange(4096, device=DEVICE), keys, scales, shuffled=True)
    index_q, weights, table = randn(3, 32, 128, dtype=FP8), randn(3, 32), ints([range(64)] * 3)
    q, latents = randn(3, 16, 576, dtype=torch.bfloat16), randn(4096, 576, dtype=torch.bfloat16)
    lengths, router, workspace = ints([1, 1, 0]), randn(3, 256), poisoned(2, 4096)

    def step():
        paged, plain = poisoned(2, 3, 512, dtype=torch.int32)
        indexer.paged_indexer_topk(index_q, cache, weights, lengths, table, workspace, paged, shuffled=True)
        indexer.indexer_topk(index_q, keys, scales, weights, 0 * lengths, lengths, plain)
        return paged, plain, sparse_mla(q, latents, paged, 0.1), *grouped_topk(router, 8, 8, 4)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    lengths.copy_(ints([4096, 300, 2049]))
    for tensor in (q, weights, router):
        tensor.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)
    assert (captured[0] >= 0).sum(dim=1).tolist() == [512, 300, 512]
