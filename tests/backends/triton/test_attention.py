"""The Triton paged attention and plain MLA against float64."""

import itertools

import pytest
import torch

from tests.backends.triton.support import (
    DEVICE,
    FP8,
    assert_rows_close,
    ints,
    needs_gpu,
    poisoned,
    randn,
    runs_kernels,
)
from vrepro_backends.ops import attention as reference
from vrepro_backends.ops.triton import splits
from vrepro_backends.ops.triton.attention import paged_attention, paged_mla

pytestmark = runs_kernels
BF16 = torch.bfloat16
TOLERANCE = 8e-3  # the softmax weights and the result are each rounded to bf16
SCALE = 0.1
# Queries and keys of each request: decodes, one with drafts, an empty request, a chunk and a whole prompt.
MIXED = [(1, 150), (1, 1), (3, 70), (0, 0), (21, 140), (19, 19)]


class Batch:
    """Requests in shuffled blocks of a strided cache. What no request has written is NaN."""

    def __init__(self, requests, heads, groups, dims, dtype=BF16, block_size=16, padding=2, q_dtype=BF16):
        self.requests, self.block_size = requests, block_size
        counts = [-(-keys // block_size) for _, keys in requests]
        free = (torch.randperm(sum(counts)) + 1).split(counts)
        table = ints([blocks.tolist() + [0] * (max(counts) + 1 - len(blocks)) for blocks in free])
        starts = ints([0, *itertools.accumulate(queries for queries, _ in requests)])
        self.sequences = table, starts, ints([keys for _, keys in requests])
        self.q = randn(int(starts[-1]) + padding, heads + 1, dims[0], dtype=q_dtype)[:, :heads]
        # As in vLLM, heads come before rows, keys and values share a row, and layers share a block.
        rows = poisoned(sum(counts) + 1, 2, groups, block_size, sum(dims))
        for index, (_, keys) in enumerate(requests):
            rows[:, 1].transpose(1, 2)[self._places(index)] = randn(keys, groups, sum(dims))
        self.caches = rows.to(dtype)[:, 1].transpose(1, 2).split(dims, dim=-1)

    def _places(self, index):
        positions, table = torch.arange(self.requests[index][1], device=DEVICE), self.sequences[0]
        return table[index, positions // self.block_size].long(), positions % self.block_size

    def exact(
        self, caches=None, causal=True, window=None, soft_cap=None, sinks=None, k_scale=1.0, v_scale=1.0
    ):
        key_cache, value_cache = (cache.double() for cache in caches or self.caches)
        heads, row = self.q.shape[1], 0
        out = torch.zeros(len(self.q), heads, value_cache.shape[-1], dtype=torch.float64, device=DEVICE)
        for index, (queries, keys) in enumerate(self.requests):
            k, v = key_cache[self._places(index)] * k_scale, value_cache[self._places(index)] * v_scale
            q = self.q[row : row + queries].double().unflatten(1, (k.shape[1], -1))
            scores = torch.einsum("qghd,ngd->ghqn", q, k).mul_(SCALE)
            if soft_cap:
                scores = soft_cap * (scores / soft_cap).tanh()
            positions = torch.arange(keys, device=DEVICE)
            distance = positions[keys - queries :, None] - positions
            scores.masked_fill_((distance < 0) & causal | (distance >= (window or keys)), -torch.inf)
            log_mass = scores.logsumexp(dim=-1, keepdim=True)
            if sinks is not None:
                log_mass = log_mass.logaddexp(sinks.double().view(*scores.shape[:2], 1, 1))
            mixed = torch.einsum("ghqn,ngv->qghv", scores.sub_(log_mass).exp_(), v)
            out[row : row + queries] = mixed.flatten(1, 2)
            row += queries
        return out

    def check(self, decode_tokens=None, tolerance=TOLERANCE, op=paged_attention, **options):
        tokens, heads, _ = self.q.shape
        around = poisoned(tokens + 1, heads + 1, self.caches[1].shape[-1] + 16, dtype=self.q.dtype)
        out = around[:tokens, :heads, :-16]
        op(self.q, *self.caches, *self.sequences, SCALE, decode_tokens=decode_tokens, out=out, **options)
        assert_rows_close(out, self.exact(**options), tolerance)
        assert around.isnan().sum() == around.numel() - out.numel()

    def check_mla(self, decode_tokens=None, value_dim=512, kv_scale=1.0):
        rows = self.caches[0]
        out = paged_mla(
            self.q, rows[:, :, 0], *self.sequences, SCALE, value_dim, kv_scale, decode_tokens=decode_tokens
        )
        expected = self.exact((rows, rows[..., :value_dim]), k_scale=kv_scale, v_scale=kv_scale)
        assert_rows_close(out, expected, TOLERANCE)


@pytest.mark.parametrize("decode_tokens", [0, 2, 5, 99])
def test_either_kernel_is_right_for_any_token(decode_tokens):
    Batch(MIXED, 8, 1, (128, 128)).check(decode_tokens)


@pytest.mark.parametrize(
    ("heads", "groups", "dims", "block_size"),
    [(2, 2, (64, 64), 16), (14, 2, (80, 80), 48), (20, 1, (192, 128), 32), (4, 2, (512, 512), 16)],
)
def test_other_heads_and_blocks(heads, groups, dims, block_size):
    Batch(MIXED, heads, groups, dims, block_size=block_size).check(decode_tokens=2)


@pytest.mark.parametrize("op", [paged_attention, reference.paged_attention], ids=["triton", "torch"])
@pytest.mark.parametrize("names", ["window", "soft_cap", "sinks", "causal", "window soft_cap sinks"])
def test_windows_soft_caps_and_sinks(names, op):
    options = {"window": 37, "soft_cap": 1.5, "sinks": 3 * randn(8, dtype=BF16), "causal": False}
    options["sinks"][1] = -torch.inf
    Batch(MIXED, 8, 2, (64, 64)).check(1, op=op, **{name: options[name] for name in names.split()})


@pytest.mark.parametrize("decode_tokens", [0, 2])
def test_blocks_behind_a_window_are_never_read(decode_tokens):
    batch = Batch([(2, 200)], 8, 2, (64, 64), padding=0)
    expected = batch.exact(window=37)
    batch.sequences[0][0, : (198 - 36) // 16] = 0
    out = paged_attention(
        batch.q, *batch.caches, *batch.sequences, SCALE, window=37, decode_tokens=decode_tokens
    )
    assert_rows_close(out, expected, TOLERANCE)


@pytest.mark.parametrize("on_device", [False, True])
def test_an_fp8_cache_and_its_scales(on_device):
    k_scale, v_scale = torch.tensor([0.37, 2.5], device=DEVICE) if on_device else (0.37, 2.5)
    Batch(MIXED, 8, 1, (128, 128), FP8).check(1, k_scale=k_scale, v_scale=v_scale)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.float32, 1e-4)])
def test_high_scores_do_not_overflow(dtype, tolerance):
    batch = Batch(MIXED, 8, 1, (128, 128), dtype, q_dtype=dtype)
    batch.q *= 40
    batch.check(1, tolerance)


def test_more_requests_than_one_search_takes():
    Batch([(0, 0)] * 520 + [(1, 40), (2, 20)], 8, 1, (128, 128)).check(decode_tokens=1)


@pytest.mark.parametrize("heads", [8, 16, 24])
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=["bf16", "fp8"])
def test_plain_mla(heads, dtype):
    batch = Batch(MIXED, heads, 1, (576, 0), dtype)
    for decode_tokens in (1, 99):
        batch.check_mla(decode_tokens, kv_scale=0.37)


DRAFTS = {"even": [(4, 150), (4, 4), (4, 67)], "uneven": [(3, 70), (1, 129), (4, 66), (0, 0), (5, 31)]}


@pytest.mark.parametrize("name", DRAFTS)
def test_drafts_share_a_tile(name):
    for heads in (4, 24):
        Batch(DRAFTS[name], heads, 1, (64, 64)).check(99, window=37 if heads == 4 else None)
    Batch([*DRAFTS[name], (9, 80)], 16, 1, (576, 0)).check_mla(12)


def test_drafts_read_the_cache_once_and_a_tail_fills_the_gpu(monkeypatch):
    grids, to_fill_gpu = [], splits.Splits.to_fill_gpu

    def recorded(out, programs, *limits):
        chosen = to_fill_gpu(out, programs, *limits)
        grids.extend([(programs, chosen.number > 1)] if programs else [])
        return chosen

    monkeypatch.setattr(splits.Splits, "to_fill_gpu", recorded)
    Batch([(3, 70)] * 2, 16, 1, (576, 0), padding=0).check_mla(6)
    Batch([(3, 70)] * 2, 8, 1, (64, 64), padding=0).check(6)
    Batch([(16, 300)], 8, 1, (64, 64), padding=0).check(0)
    assert grids == [(2, True), (2, True), (1, True)]


def test_mla_decodes_with_more_heads_than_a_tile():
    Batch([(1, 70), (1, 33)], 72, 1, (576, 0), padding=0).check_mla()


@pytest.mark.parametrize("names", ["", "window sinks"])
def test_the_keys_of_a_cached_prefix_are_split_behind_a_decode(names, monkeypatch):
    monkeypatch.setattr(splits, "compute_units", lambda: 64)
    options = {"window": 200, "sinks": randn(8)}
    requests = [(1, 40), (19, 330), (2, 2)]
    Batch(requests, 8, 2, (64, 64)).check(1, **{name: options[name] for name in names.split()})
    if not names:
        Batch(requests, 4, 1, (576, 0)).check_mla(1)


def test_plain_mla_with_no_rotary_part():
    Batch(MIXED, 4, 1, (64, 0), block_size=32).check_mla(2, value_dim=64)


def test_no_tokens():
    batch = Batch([(0, 5)], 8, 1, (128, 128), padding=0)
    assert paged_attention(batch.q, *batch.caches, *batch.sequences, SCALE).shape == (0, 8, 128)


def test_inputs_that_do_not_match_are_refused():
    batch = Batch(MIXED, 4, 2, (64, 64))
    with pytest.raises(ValueError, match="a multiple of their heads"):
        paged_attention(batch.q[:, :3], *batch.caches, *batch.sequences, SCALE)
    with pytest.raises(ValueError, match="each of the 4 heads"):
        paged_attention(batch.q, *batch.caches, *batch.sequences, SCALE, sinks=randn(2))
    with pytest.raises(NotImplementedError, match=r"40 \+ 24"):
        paged_mla(batch.q, batch.caches[0][:, :, 0], *batch.sequences, SCALE, 40)


@needs_gpu
@pytest.mark.parametrize("each", [1, 4])
def test_replay_equals_eager_on_new_lengths(each):
    requests = [(each, 3000), (each, 70), (each, each)]
    dense, mla = Batch(requests, 8, 1, (128, 128)), Batch(requests, 16, 1, (576, 0))

    def step():
        return (
            paged_attention(dense.q, *dense.caches, *dense.sequences, SCALE, decode_tokens=3 * each),
            paged_mla(mla.q, mla.caches[0][:, :, 0], *mla.sequences, SCALE, decode_tokens=3 * each),
        )

    expected, graph = step(), torch.cuda.CUDAGraph()
    for batch in (dense, mla):
        batch.sequences[2].fill_(each)
    with torch.cuda.graph(graph):
        captured = step()
    for batch in (dense, mla):
        batch.sequences[2].copy_(ints([keys for _, keys in requests]))
    graph.replay()
    torch.testing.assert_close(captured, expected, rtol=0, atol=0)


LARGE = {
    "prefill": [(4096, 8192), (777, 777)],
    "decode-64": [(1, 8192 - 127 * index) for index in range(64)],
    "decode-1": [(1, 131_072)],
    "drafts": [(4, 8192 - 127 * index) for index in range(32)],
    "tail": [(32, 32_800)],
}


@needs_gpu
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("name", LARGE)
def test_large_prefill_and_decode(name, dtype):
    decodes = 128 if name == "drafts" else None
    Batch(LARGE[name], 8, 1, (128, 128), dtype, padding=0).check(decodes, k_scale=0.37, v_scale=2.5)
    Batch(LARGE[name], 16, 1, (576, 0), dtype, padding=0).check_mla(decodes, kv_scale=0.37)


@needs_gpu
def test_large_mla_decode_of_128_heads():
    Batch(LARGE["decode-64"][::2], 128, 1, (576, 0), padding=0).check_mla()


@needs_gpu
def test_large_offsets_pass_32_bits():
    for heads, dims in ((8, (128, 128)), (16, (576, 0))):
        batch = Batch(MIXED, heads, 1, dims)
        rows = torch.cat(batch.caches, dim=-1)
        far = torch.empty(len(rows), 2**27, dtype=BF16, device=DEVICE)[:, : rows[0].numel()].view(rows.shape)
        batch.caches = far.copy_(rows).split(dims, dim=-1)
        batch.check(2) if dims[1] else batch.check_mla(2)
