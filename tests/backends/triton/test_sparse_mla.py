"""The Triton sparse MLA against float64."""

import pytest
import torch

from tests.backends.triton.support import (
    DEVICE,
    FP8,
    assert_rows_close,
    needs_gpu,
    poisoned,
    randn,
    runs_kernels,
)
from vrepro_backends.ops import sparse_mla as reference
from vrepro_backends.ops.triton.sparse_mla import sparse_mla

pytestmark = runs_kernels
BF16 = torch.bfloat16
TOLERANCE = 8e-3  # the softmax weights and the result are each rounded to bf16
SCALE = 0.1


def exact(q, rows, slots, value_dim=512, kv_scale=1.0):
    out = torch.zeros(*q.shape[:2], value_dim, dtype=torch.float64, device=DEVICE)
    for token, listed in enumerate(slots):
        latent = rows.view(torch.uint8)[listed[listed >= 0].long()].view(rows.dtype).double() * kv_scale
        out[token] = (q[token].double() @ latent.T * SCALE).softmax(dim=-1) @ latent[:, :value_dim]
    return out


def ragged_slots(tokens, width, keys):
    """Full, empty, nearly empty, short and holed rows in turn. Slot 0 is never used."""
    slots = torch.randint(1, keys, (tokens, width), dtype=torch.int32, device=DEVICE)
    slots[1::5] = -1
    slots[2::5, :-1] = -1
    slots[3::5, width // 3 :] = -1
    slots[4::5, ::2] = -1
    return slots


def cache_rows(keys, dim, dtype):
    rows = randn(keys, dim)
    rows[0] = torch.nan  # where padding would point if it were clamped
    return rows.to(dtype)


@pytest.mark.parametrize("dim", [576, 512])
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("tokens", [1, 2, 5])
def test_ragged_rows_match_float64(dim, dtype, tokens):
    q, rows = randn(tokens, 16, dim, dtype=BF16), cache_rows(192, dim, dtype)
    slots, out = ragged_slots(tokens, 75, 192), poisoned(tokens, 16, 512, dtype=BF16)
    assert sparse_mla(q, rows.view(-1, 16, dim), slots, SCALE, out=out) is out
    assert_rows_close(out, exact(q, rows, slots), TOLERANCE)


@pytest.mark.parametrize("heads", [2, 24])
def test_any_head_count_writes_only_its_own_part_of_strided_tensors(heads):
    q, rows = randn(heads, 2, 80, dtype=BF16).transpose(0, 1), cache_rows(96, 80, BF16)
    cache = poisoned(8, 2, 12, 80, dtype=BF16)[:, 1].copy_(rows.view(8, 12, 80))
    slots, around = ragged_slots(10, 90, 96)[::5, 3:], poisoned(2, heads + 1, 128, dtype=BF16)
    out = sparse_mla(q, cache, slots, SCALE, 64, out=around[:, :heads, :64])
    assert_rows_close(out, exact(q, rows, slots, 64), TOLERANCE)
    assert around[:, heads:].isnan().all()
    assert around[..., 64:].isnan().all()


@pytest.mark.parametrize("on_device", [False, True])
def test_fp8_queries_and_a_cache_scale_agree_with_the_torch_op(on_device):
    q, rows, slots = randn(5, 16, 576, dtype=FP8), cache_rows(64, 576, FP8), ragged_slots(5, 40, 64)
    kv_scale = torch.tensor([0.37], device=DEVICE) if on_device else 0.37
    expected = exact(q, rows, slots, kv_scale=0.37)
    for op in (sparse_mla, reference.sparse_mla):
        out = op(q, rows, slots, SCALE, kv_scale=kv_scale)
        assert out.dtype == BF16
        assert_rows_close(out, expected, TOLERANCE)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.float32, 1e-4)])
def test_high_scores_do_not_overflow(dtype, tolerance):
    q, rows, slots = 40 * randn(1, 16, 576, dtype=dtype), cache_rows(64, 576, dtype), ragged_slots(1, 99, 64)
    assert_rows_close(sparse_mla(q, rows, slots, SCALE), exact(q, rows, slots), tolerance)


def test_queries_beyond_the_range_of_fp16_over_an_fp8_cache():
    q, rows, slots = 2**20 * randn(1, 16, 576, dtype=BF16), cache_rows(64, 576, FP8), ragged_slots(1, 40, 64)
    assert_rows_close(sparse_mla(q, rows, slots, SCALE / 2**20), exact(q / 2**20, rows, slots), TOLERANCE)


def test_no_queries_and_no_slots():
    q, rows, slots = randn(2, 16, 576, dtype=BF16), cache_rows(8, 576, BF16), ragged_slots(2, 4, 8)
    assert sparse_mla(q[:0], rows, slots[:0], SCALE).shape == (0, 16, 512)
    assert (sparse_mla(q, rows, slots[:, :0], SCALE, out=poisoned(2, 16, 512)) == 0).all()


def test_shapes_that_it_cannot_take_are_refused():
    q, rows, slots = randn(2, 16, 552), randn(8, 552), ragged_slots(2, 4, 8)
    with pytest.raises(ValueError, match=r"512 \+ 40"):
        sparse_mla(q, rows, slots, SCALE)
    with pytest.raises(ValueError, match="do not match"):
        sparse_mla(q[..., :512], rows, slots, SCALE)
    with pytest.raises(ValueError, match="`slots` has stride 2"):
        sparse_mla(q[..., :512], rows[:, :512], slots[:, ::2], SCALE)


@needs_gpu
@pytest.mark.parametrize("dim", [576, 512])
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("tokens", "keys"), [(16_384, 20_480), (64, 131_072), (1, 131_072)])
def test_large_prefill_and_decode(dim, dtype, tokens, keys):
    q, rows = randn(tokens, 16, dim, dtype=BF16), cache_rows(keys, dim, dtype)
    slots = ragged_slots(tokens, 2048, keys)
    out = sparse_mla(q, rows.view(-1, 64, dim), slots, SCALE, out=poisoned(tokens, 16, 512, dtype=BF16))
    assert out.isfinite().all()
    some = slice(None, None, 127 if tokens > 64 else 1)
    assert_rows_close(out[some], exact(q[some], rows, slots[some]), TOLERANCE)


@needs_gpu
def test_large_offsets_pass_32_bits():
    tokens, keys = 9, 8_000_000
    cache = torch.empty(keys, 576, dtype=BF16, device=DEVICE)
    cache[-64:] = cache_rows(64, 576, BF16)
    q = torch.empty(tokens, 2**29, dtype=BF16, device=DEVICE)[:, : 16 * 576].unflatten(1, (16, 576)).normal_()
    slots = ragged_slots(tokens, 128, 64)
    out = sparse_mla(q, cache, torch.where(slots < 0, -1, slots + keys - 64), SCALE)
    assert_rows_close(out, exact(q, cache[-64:], slots), TOLERANCE)
