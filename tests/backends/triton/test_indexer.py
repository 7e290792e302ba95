"""The Triton indexer against float64: plain and paged, fp8 and MXFP4."""

from typing import NamedTuple

import pytest
import torch

from tests.backends.triton.support import (
    DEVICE,
    FP8,
    assert_best_columns,
    assert_rows_close,
    ints,
    needs_gpu,
    poisoned,
    randn,
    runs_kernels,
)
from vrepro_backends.ops import index_cache
from vrepro_backends.ops import indexer as reference
from vrepro_backends.ops.triton import indexer

pytestmark = runs_kernels
formats = pytest.mark.parametrize("key_format", ["fp8", "mxfp4"])
DIM = 128
TOLERANCE = 1e-3  # Hopper sums fp8 products in fewer bits than fp32
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


class Keys(NamedTuple):
    stored: torch.Tensor
    scales: torch.Tensor
    true: torch.Tensor


def make_keys(count, key_format):
    if key_format == "fp8":
        stored, scales = randn(count, DIM, dtype=FP8), torch.rand(count, device=DEVICE) + 0.5
        return Keys(stored, scales, stored.double() * scales[:, None])
    codes = torch.randint(16, (count, DIM), device=DEVICE)
    exponents = torch.randint(123, 130, (count, DIM // 32), device=DEVICE)
    values = torch.tensor(E2M1 + [-value for value in E2M1], dtype=torch.float64, device=DEVICE)[codes]
    true = values * (2.0 ** (exponents - 127)).repeat_interleave(32, dim=1)
    return Keys((codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), exponents.to(torch.uint8), true)


def make_cache(keys, block_size, shuffled):
    """The keys in order, in blocks with a gap between them."""
    stored = keys.stored.view(torch.uint8)
    if shuffled:
        stored = stored.view(-1, 16, stored.shape[1] // 16, 16).transpose(1, 2)
    blocks = len(keys.true) // block_size
    packed = torch.cat([stored.reshape(blocks, -1), keys.scales.view(torch.uint8).view(blocks, -1)], dim=1)
    spaced = packed.new_full((blocks, 2, packed.shape[1]), 255)[:, 0].copy_(packed)
    return spaced.unflatten(1, (block_size, -1))


def exact(q, keys, weights, starts, ends):
    logits = torch.stack(
        [w.double() @ (row.double() @ keys.T).relu() for row, w in zip(q, weights, strict=True)]
    )
    columns = torch.arange(len(keys), device=DEVICE)
    return logits.masked_fill((columns < starts[:, None]) | (columns >= ends[:, None]), -torch.inf)


def exact_paged(q, keys, weights, lengths, table, block_size):
    blocks = keys.true.view(-1, block_size, DIM)
    rows = zip(q[:, None], table.long(), weights[:, None], lengths[:, None], strict=True)
    return torch.cat([exact(row, blocks[own].flatten(0, 1), w, 0 * end, end) for row, own, w, end in rows])


def assert_logits(actual, expected):
    seen = expected != -torch.inf
    # A row of one logit may cancel to nearly nothing, while its error is that of a typical logit.
    typical = expected[seen].std().item()
    assert_rows_close(actual.where(seen, 0), expected.where(seen, 0), TOLERANCE, smallest_norm=typical)


def ragged_problem(heads, key_format):
    starts, ends = ints([0, 0, 5, 90, 90, 290, 130, 0, 299]), ints([300, 40, 5, 221, 20, 999, 170, 33, 300])
    return randn(9, heads, DIM, dtype=FP8), make_keys(300, key_format), randn(9, heads), starts, ends


@formats
@pytest.mark.parametrize("heads", [4, 32, 48])
def test_logits_of_ragged_rows(heads, key_format):
    q, keys, *rest = ragged_problem(heads, key_format)
    logits, expected = indexer.indexer_logits(q, keys.stored, keys.scales, *rest), exact(q, keys.true, *rest)
    assert torch.equal(logits == -torch.inf, expected == -torch.inf)
    assert_logits(logits, expected)


@formats
@pytest.mark.parametrize("workspace_rows", [2, 100])
def test_topk_in_a_workspace_of_any_size(key_format, workspace_rows, monkeypatch):
    monkeypatch.setattr(indexer, "WORKSPACE_BYTES", workspace_rows * 300 * 4)
    q, keys, weights, starts, ends = ragged_problem(32, key_format)
    out = poisoned(9, 32, dtype=torch.int32)
    indexer.indexer_topk(q, keys.stored, keys.scales, weights, starts, ends, out)
    assert_best_columns(out, exact(q, keys.true, weights, starts, ends), starts, TOLERANCE)


def test_no_queries_and_no_keys():
    q, keys, weights, starts, ends = ragged_problem(32, "fp8")
    out = poisoned(9, 8, dtype=torch.int32)
    indexer.indexer_topk(q[:0], keys.stored, keys.scales, weights[:0], starts[:0], ends[:0], out[:0])
    assert (indexer.indexer_topk(q, keys.stored[:0], keys.scales[:0], weights, starts, ends, out) == -1).all()


@formats
@pytest.mark.parametrize(("block_size", "shuffled"), [(1, False), (64, False), (16, True), (64, True)])
def test_paged_logits_and_topk(key_format, block_size, shuffled):
    q, keys, weights = randn(5, 32, DIM, dtype=FP8), make_keys(384, key_format), randn(5, 32)
    cache, lengths = make_cache(keys, block_size, shuffled), ints([192, 0, 1, 65, 150])
    table = torch.stack([torch.randperm(len(cache), device=DEVICE)[: 192 // block_size] for _ in q]).int()
    expected = exact_paged(q, keys, weights, lengths, table, block_size)
    table[torch.arange(table.shape[1], device=DEVICE) * block_size >= lengths[:, None]] = 2**30  # never read

    logits = indexer.paged_indexer_logits(q, cache, weights, lengths, table, poisoned(6, 200), shuffled)
    assert_logits(logits[:5, :192], expected)
    assert logits.isfinite().sum() == lengths.sum()
    out = poisoned(5, 24, dtype=torch.int32)
    indexer.paged_indexer_topk(q, cache, weights, lengths, table, poisoned(2, 200), out, shuffled)
    assert_best_columns(out, expected, 0 * lengths, TOLERANCE)


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_paged_topk_of_many_rows_goes_by_the_maxima_of_groups(shuffled, monkeypatch):
    monkeypatch.setattr(indexer, "_MOST_SPLIT_ROWS", 1)
    q, keys, weights = randn(4, 16, DIM, dtype=FP8), make_keys(640, "fp8"), -randn(4, 16).abs()
    cache, lengths = make_cache(keys, 32, shuffled), ints([640, 0, 333, 601])
    table = torch.stack([torch.randperm(len(cache), device=DEVICE) for _ in q]).int()
    out = poisoned(4, 12, dtype=torch.int32)
    indexer.paged_indexer_topk(q, cache, weights, lengths, table, poisoned(3, 650), out, shuffled)
    assert_best_columns(out, exact_paged(q, keys, weights, lengths, table, 32), 0 * lengths, TOLERANCE)


@pytest.mark.parametrize("shuffled", [False, True])
def test_it_reads_what_the_torch_ops_write(shuffled):
    cache = torch.zeros(4, 32, DIM + 4, dtype=torch.uint8, device=DEVICE)
    slots = torch.randperm(128, device=DEVICE)
    index_cache.write_keys(cache, slots, *index_cache.quantize(randn(128, DIM), FP8), shuffled)
    inputs = randn(1, 32, DIM, dtype=FP8), cache, randn(1, 32), ints([96]), ints([[2, 0, 3]])
    ours, theirs = (
        op.paged_indexer_logits(*inputs, poisoned(1, 96), shuffled) for op in (indexer, reference)
    )
    assert_rows_close(ours, theirs.double(), TOLERANCE)


def test_keys_of_the_wrong_shape_are_refused():
    q, keys, weights, starts, ends = ragged_problem(32, "fp8")
    with pytest.raises(ValueError, match="64 entries and 4 scales"):
        indexer.indexer_logits(q, keys.stored.view(torch.uint8), keys.scales, weights, starts, ends)
    cache = torch.zeros(2, 8, DIM + 4, dtype=torch.uint8, device=DEVICE)
    rest = weights, ends, ints([[0]] * 9), poisoned(9, 8)
    with pytest.raises(ValueError, match="block size that 16 divides"):
        indexer.paged_indexer_logits(q, cache, *rest, shuffled=True)
    with pytest.raises(ValueError, match="128 bytes a key"):
        indexer.paged_indexer_logits(q, cache[..., :DIM], *rest, shuffled=False)


@needs_gpu
@formats
@pytest.mark.parametrize("heads", [32, 64])
def test_large_chunk_stays_in_its_workspace(heads, key_format):
    q, weights = randn(16_384, heads, DIM, dtype=FP8), randn(16_384, heads)
    keys, ends = make_keys(20_480, key_format), ints(range(4097, 20_481))
    out, starts = poisoned(16_384, 2048, dtype=torch.int32), 0 * ends
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    indexer.indexer_topk(q, keys.stored, keys.scales, weights, starts, ends, out)
    assert torch.cuda.max_memory_allocated() - before <= 256 << 20
    assert ((out >= 0) & (out < ends[:, None])).all()
    some = slice(0, None, 127)
    expected = exact(q[some], keys.true, weights[some], starts[some], ends[some])
    assert_best_columns(out[some], expected, starts[some], TOLERANCE)


@needs_gpu
@formats
@pytest.mark.parametrize("most_split_rows", [0, 3])
def test_large_offsets_of_a_million_token_context(key_format, most_split_rows, monkeypatch):
    """Both the cache and the workspace reach past 2**32 entries."""
    monkeypatch.setattr(indexer, "_MOST_SPLIT_ROWS", most_split_rows)
    q, keys, weights = randn(3, 32, DIM, dtype=FP8), make_keys(2**20, key_format), randn(3, 32)
    blocks = make_cache(keys, 64, shuffled=True)
    cache = torch.empty(len(blocks) * 70, *blocks.shape[1:], dtype=torch.uint8, device=DEVICE)
    cache[-len(blocks) :] = blocks
    table = torch.stack([torch.randperm(len(blocks), device=DEVICE) for _ in q]).int()
    lengths, out = ints([100, 700_001, 2**20]), poisoned(3, 2048, dtype=torch.int32)
    workspace = torch.empty(3, 2**31 - 16, device=DEVICE)[:, : 2**20]
    far = table + len(cache) - len(blocks)
    indexer.paged_indexer_topk(q, cache, weights, lengths, far, workspace, out, shuffled=True)
    assert_best_columns(out, exact_paged(q, keys, weights, lengths, table, 64), 0 * lengths, TOLERANCE)
