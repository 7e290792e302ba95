"""The indexer references against their formula in float64."""

import itertools

import pytest
import torch

from vrepro_backends.ops import index_cache, indexer, key_pools

pytestmark = pytest.mark.usefixtures("tiny_tiles")


def inputs(queries, keys):
    q = torch.randn(queries, 8, 128).to(torch.float8_e4m3fn)
    return q, *index_cache.quantize(torch.randn(keys, 128) * torch.rand(keys, 1)), torch.randn(queries, 8)


def formula(q, k, scales, weights):
    per_head = torch.einsum("mhd,nd->mhn", q.double(), k.double()).relu()
    return (torch.einsum("mh,mhn->mn", weights.double(), per_head) * scales).float()


def assert_best(chosen, logits):
    """Compares scores, so that equal ones may come in either order."""
    count = min(len(chosen), len(logits))
    assert chosen[count:].eq(-1).all()
    assert len(set(chosen[:count].tolist()) - {-1}) == count
    torch.testing.assert_close(logits[chosen[:count]], logits.topk(count).values, atol=1e-4, rtol=1e-4)


def ranges(queries, keys):
    starts = torch.randint(10, keys // 2, (queries,), dtype=torch.int32)
    ends = starts + torch.randint(0, keys // 2, (queries,), dtype=torch.int32)
    ends[3] = starts[3]
    return starts, ends


def test_logits_are_hidden_outside_each_rows_range():
    operands, (starts, ends) = inputs(70, 90), ranges(70, 90)
    hidden = (torch.arange(90) < starts[:, None]) | (torch.arange(90) >= ends[:, None])
    expected = formula(*operands).masked_fill(hidden, -torch.inf)
    torch.testing.assert_close(
        indexer.indexer_logits(*operands, starts, ends), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("top_k", [16, 128])
def test_top_k_counts_from_the_rows_start(top_k):
    operands, (starts, ends) = inputs(70, 90), ranges(70, 90)
    logits, poisoned = formula(*operands), torch.full((70, top_k), 999, dtype=torch.int32)
    fused = indexer.indexer_topk(*operands, starts, ends, poisoned.clone())
    apart = indexer.topk_per_row(logits, starts, ends, poisoned.clone())
    for row, result in itertools.product(range(70), (fused, apart)):
        assert_best(result[row], logits[row, starts[row] : ends[row]])


@pytest.mark.parametrize("shuffled", [True, False])
def test_paged_top_k_fits_a_workspace_of_fewer_rows(shuffled):
    q, k, scales, weights = inputs(5, 96)
    cache = torch.full((9, 2, 32, 132), 255, dtype=torch.uint8)[:, 1]  # NaN wherever nothing is written
    blocks, lengths = torch.tensor([7, 2, 4]), torch.tensor([90, 0, 3, 64, 33])
    slots = (blocks[:, None] * 32 + torch.arange(32)).flatten()
    index_cache.write_keys(cache, slots[:90], k, scales, shuffled)
    workspace, out = torch.full((2, 500), torch.inf), torch.full((5, 8), 999, dtype=torch.int32)

    indexer.paged_indexer_topk(q, cache, weights, lengths, blocks.expand(5, -1), workspace, out, shuffled)

    for chosen, logits, length in zip(out, formula(q, k, scales, weights), lengths, strict=True):
        assert_best(chosen, logits[:length])


def test_a_shuffled_block_is_tiles_of_16_by_16_then_scales():
    cache, (_, k, scales, _) = torch.zeros(2, 32, 132, dtype=torch.uint8), inputs(1, 1)
    index_cache.write_keys(cache, torch.tensor([32 + 19]), k, scales, shuffled=True)

    block, dims = cache[1].flatten(), torch.arange(128)
    assert block[16 * 128 + dims // 16 * 256 + 3 * 16 + dims % 16].equal(k[0].view(torch.uint8))
    assert block[32 * 128 :].view(torch.float32)[19] == scales[0]
    read, read_scales = index_cache.read_keys(cache, torch.tensor([32 + 19]), shuffled=True)
    assert read.float().equal(k.float()) and read_scales.equal(scales)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_quantized_keys_keep_their_values(dtype):
    keys = torch.cat([torch.randn(20, 128) * 30, torch.zeros(1, 128)])
    values, scales = index_cache.quantize(keys, dtype)
    assert scales.log2().frac().eq(0).all()
    torch.testing.assert_close(values.float() * scales[:, None], keys, rtol=2**-4, atol=0.01)


def test_hadamard_is_sylvesters_matrix():
    signs = [[(-1) ** (row & column).bit_count() for column in range(128)] for row in range(128)]
    torch.testing.assert_close(key_pools.hadamard(torch.eye(128)), torch.tensor(signs) / 128**0.5)


@pytest.mark.parametrize("steps", [[23], [1] * 23, [3, 2, 11, 1, 6]])
def test_pools_are_the_same_however_the_steps_cut_them(steps):
    sequences, ring, pools = torch.randn(2, 23, 8), torch.full((3, 8, 8), torch.nan), [[], []]
    for positions in torch.arange(23).split(steps):
        batch = sequences[:, positions].flatten(0, 1)
        ring_slots = torch.cat([block * 8 + positions % 8 for block in (2, 1)])
        last_tokens = (positions.repeat(2) % 4 == 3).nonzero()[:, 0]
        members = key_pools.pool_members(last_tokens, batch, ring, ring_slots, 4)
        key_pools.remember(batch, ring, ring_slots)
        for token, pool in zip(last_tokens, members, strict=True):
            pools[token // len(positions)].append(pool)
    assert torch.stack([torch.cat(own) for own in pools]).equal(sequences[:, :20])


def test_chosen_pools_become_tokens_and_the_unfinished_pool_is_kept():
    tokens = key_pools.tokens_of_pools(torch.tensor([[1, -1], [0, 1]]), torch.tensor([9, 7]), 4)
    assert [sorted(row[row >= 0].tolist()) for row in tokens] == [[4, 5, 6, 7, 8, 9], list(range(8))]
