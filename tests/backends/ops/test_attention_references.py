"""The attention references against the textbook formula, one query at a time in float64."""

import itertools

import pytest
import torch

from vrepro_backends.ops import attention, paging
from vrepro_backends.ops.sparse_mla import sparse_mla

pytestmark = pytest.mark.usefixtures("tiny_tiles")
FP8 = torch.float8_e4m3fn


def one_query(q, k, v, scale, soft_cap=None):
    """q [H, D] over k [N, G, D] and v [N, G, V]."""
    k, v = (part.double().repeat_interleave(len(q) // part.shape[1], dim=1) for part in (k, v))
    scores = torch.einsum("hd,nhd->hn", q.double(), k) * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    return torch.einsum("hn,nhv->hv", scores.softmax(-1), v).float(), scores.logsumexp(-1).float()


def starts(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


@pytest.mark.parametrize("dim", [576, 512])
@pytest.mark.parametrize(("dtype", "kv_scale"), [(torch.bfloat16, 1.0), (FP8, 0.37)])
def test_sparse_mla_skips_holes_and_never_reads_unwritten_rows(dim, dtype, kv_scale):
    cache = torch.randn(5, 2, 16, dim).to(dtype)[:, 0]  # blocks lie apart, as when layers share a pool
    cache[0] = torch.nan
    q, slots = torch.randn(9, 4, dim), torch.randint(16, 80, (9, 12))
    slots[torch.rand(9, 12) < 0.3] = -1
    slots[4] = -1

    out = sparse_mla(q, cache, slots, 0.05, kv_scale=kv_scale, out=torch.full((9, 4, 512), torch.nan))

    rows = cache.double().flatten(0, 1)[:, None] * kv_scale
    for query, chosen, result in zip(q, slots, out, strict=True):
        latent = rows[chosen[chosen >= 0]]
        torch.testing.assert_close(result, one_query(query, latent, latent[..., :512], 0.05)[0])


@pytest.mark.parametrize("causal", [True, False])
def test_ragged_attention_and_its_log_sum_exp(causal):
    queries, keys = [40, 0, 3, 2], [40, 5, 70, 0]
    q, k, v = torch.randn(45, 4, 24), torch.randn(115, 2, 24), torch.randn(115, 2, 16)

    out, lse = attention.ragged_attention(q, k, v, starts(queries), starts(keys), 0.2, causal)

    row = 0
    for count, length, first in zip(queries, keys, starts(keys).tolist(), strict=False):
        for place in range(count):
            seen = slice(first, first + (max(length - count + place + 1, 0) if causal else length))
            torch.testing.assert_close((out[row], lse[row]), one_query(q[row], k[seen], v[seen], 0.2))
            row += 1


@pytest.mark.parametrize(("window", "soft_cap"), [(None, None), (7, None), (None, 1.5)])
def test_paged_attention_follows_the_block_table(window, soft_cap):
    queries, lengths = [1, 35, 0], [20, 47, 0]
    table = torch.tensor([[5, 2, -1], [1, 6, 3], [-1, -1, -1]], dtype=torch.int32)
    q, keys, values = torch.randn(36, 6, 8), torch.randn(7, 16, 2, 8), torch.randn(7, 16, 2, 8)

    out = attention.paged_attention(
        q, keys, values, table, starts(queries), torch.tensor(lengths), 0.3, window=window, soft_cap=soft_cap
    )

    for row, (request, position) in enumerate([(0, 19), *((1, p) for p in range(12, 47))]):
        seen = slice(max(position + 1 - window, 0) if window else 0, position + 1)
        k, v = (cache[table[request]].flatten(0, 1)[seen] for cache in (keys, values))
        torch.testing.assert_close(out[row], one_query(q[row], k, v, 0.3, soft_cap)[0])


def test_plain_mla_is_sparse_mla_over_every_earlier_position():
    cache, q = torch.randn(4, 16, 576).to(FP8), torch.randn(5, 4, 576)
    table = torch.tensor([[3, 1]], dtype=torch.int32)
    positions = torch.arange(25).expand(5, -1).masked_fill(torch.ones(5, 25).triu(21).bool(), -1)
    slots = paging.slots_of(positions, table, torch.zeros(5, dtype=torch.int32), 16)

    plain = attention.paged_mla(q, cache, table, starts([5]), torch.tensor([25]), 0.05, kv_scale=0.5)

    torch.testing.assert_close(plain, sparse_mla(q, cache, slots, 0.05, kv_scale=0.5))


def test_padded_rows_of_a_csr_table():
    rows = paging.padded_rows(starts([2, 0, 3]), torch.tensor([7, 8, 4, 5, 6]))
    assert rows.tolist() == [[7, 8, -1], [-1, -1, -1], [4, 5, 6]]


def test_a_write_skips_padding():
    cache = torch.zeros(2, 2, 1)
    paging.write_slots(cache, torch.tensor([2, -1, 1]), torch.tensor([[5.0], [6.0], [7.0], [8.0]]))
    assert cache.flatten().tolist() == [0, 7, 5, 0]


def test_fp8_saturates():
    assert paging.to_fp8(torch.tensor([1e6, -1e6]), 2.0, FP8).float().tolist() == [448, -448]
