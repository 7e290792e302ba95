"""What a stand-in must not get right, AITER's tuning tables, and kernels that are interpreted."""

import dataclasses
import inspect
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from vrepro_backends.emulation import miniatures, steps
from vrepro_backends.emulation.aiter import attention, indexer, mxfp4_indexer, tuning
from vrepro_backends.emulation.aiter.table import FP8
from vrepro_backends.emulation.config import config
from vrepro_backends.emulation.vllm_ops import interpreted
from vrepro_backends.emulation.vllm_ops.attention import rocm_sparse_attn
from vrepro_backends.ops.quantization import dequantize_mxfp4, quantize_mxfp4, rounded_to_mxfp4


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def decode(heads, dtype, planned_heads, width=576, **planned):
    schedule, one = torch.zeros(2, dtype=torch.uint64), torch.ones(1)
    attention.get_mla_metadata_v1(
        ints(0, 1), ints(0, 2), ints(1), planned_heads, 1, True, schedule, **planned
    )
    tensors = noise(1, heads, width).to(dtype), noise(2, 1, 1, width).to(dtype), torch.zeros(1, heads, 512)
    lists = ints(0, 1), ints(0, 2), ints(0, 1), ints(1)
    attention.mla_decode_fwd(*tensors, *lists, 1, work_meta_data=schedule, q_scale=one, kv_scale=one)


def test_a_schedule_must_be_made_for_the_kernels_heads_and_for_types_that_fold_them_alike():
    decode(32, FP8, 32, dtype_kv=FP8)
    decode(16, FP8, 16)
    for arguments in ((32, FP8, 32), (32, torch.bfloat16, 16)):
        with pytest.raises(AssertionError, match="other heads or types"):
            decode(*arguments)


def test_the_mla_kernel_has_no_form_for_rows_without_rope():
    with pytest.raises(AssertionError, match="rows of 512"):
        decode(16, torch.bfloat16, 16, width=512)


def test_the_paged_indexer_writes_nothing_past_a_requests_last_block():
    out, cache = torch.full((1, 256), 7.0), torch.zeros(4, 64, 1, 132, dtype=torch.uint8)
    pages = ints(70), ints([0, 1, 2, 3]), 256
    queries = noise(1, 1, 16, 128).to(FP8)
    indexer.deepgemm_fp8_paged_mqa_logits(queries, cache, torch.ones(1, 16), out, *pages, True, 64)
    assert out[0, 70:128].isneginf().all() and (out[0, 128:] == 7).all()


def test_the_mxfp4_indexer_scores_the_keys_that_it_cached():
    keys, queries, weights = noise(40, 128).bfloat16(), noise(1, 1, 4, 128), noise(1, 4)
    cache, unturned = torch.zeros(3, 32, 68, dtype=torch.uint8), torch.tensor([[1.0] * 32 + [0.0] * 32] * 40)
    slots = torch.cat([torch.arange(64, 96), torch.arange(8)])
    stored = torch.arange(40), unturned, torch.ones(128), 0.0, cache, slots, 1
    mxfp4_indexer.k_norm_rope_mxfp4_cache(keys, *stored, shuffle=(16, 16, 4))
    out = torch.empty(1, 64)
    mxfp4_indexer.paged_mxfp4_mqa_logits(
        *quantize_mxfp4(queries), cache[:, :, None], weights, ints(40), ints([2, 0]), 64, out_logits=out
    )
    normed = rounded_to_mxfp4(torch.nn.functional.rms_norm(keys.float(), (128,), eps=0).bfloat16())
    exact = weights @ (rounded_to_mxfp4(queries)[0, 0] @ normed.T).relu()
    assert torch.allclose(out[:, :40], exact, atol=1e-3) and out[:, 40:].isneginf().all()


def test_tuning_is_read_from_the_tables_of_aiter_for_this_gpu(tmp_path, monkeypatch):
    (folder := tmp_path / "aiter/configs/model_configs").mkdir(parents=True)
    (folder / "some_a8w8_tuned_gemm.csv").write_text(
        "gfx,cu_num,M,N,K\ngfx950,256,1,64,32\ngfx942,304,1,96,32\n"
    )
    monkeypatch.setattr(tuning, "config", lambda: dataclasses.replace(config(), aiter_tables=str(tmp_path)))
    from aiter.ops.gemm_op_a8w8 import AITER_CONFIGS, get_GEMM_config_with_quant_type

    table = AITER_CONFIGS.AITER_CONFIG_GEMM_A8W8_FILE
    assert [bool(get_GEMM_config_with_quant_type(1, n, 32, FP8, table)) for n in (64, 96)] == [True, False]


def test_a_layer_asks_about_the_size_of_the_real_layer(monkeypatch):
    manifest = {"layers": [0, 3], "real_sizes": {"model.layers.3.proj": [4096, 7168]}}
    monkeypatch.setattr(miniatures, "_current", manifest)
    ops = type("Ops", (), {"is_gemm_tuned": staticmethod(lambda n, k_bytes: (n, k_bytes))})
    miniatures.tuned_as_the_real_layer(SimpleNamespace(rocm_aiter_ops=ops))

    def choose(layer):
        return ops.is_gemm_tuned(layer.output_size, layer.input_size // 2)

    assert choose(SimpleNamespace(prefix="model.layers.1.proj", output_size=128, input_size=256)) == (
        4096,
        3584,
    )


@pytest.mark.parametrize(("answer", "results", "launches"), [(1.01, [1, 1], 1), (5.0, [5, 5], 2)])
def test_a_kernel_that_differs_from_its_quick_form_takes_its_place(answer, results, launches):
    calls = []

    def kernel(output, seq_lens):
        calls.append(output.fill_(answer))

    both = interpreted._Kernel(lambda output, seq_lens: output.fill_(1), kernel)
    outputs = [torch.empty(1, 4) for _ in results]
    with steps.serving():
        for output in outputs:
            both.run(output, ints(3))
    assert [float(output[0, 0]) for output in outputs] == results and len(calls) == launches


def test_the_quick_form_of_sparse_attention_agrees_with_vllms_kernel_on_sinks_and_lengths():
    from vllm.v1.attention.ops.rocm_aiter_mla_sparse import rocm_sparse_attn_prefill

    q, kv = noise(3, 4, 512).bfloat16(), noise(40, 1, 512).bfloat16()
    slots = torch.arange(36).view(3, 12).int().index_fill(1, torch.tensor([2]), -1)
    given = {"indices": slots, "topk_length": ints(12, 5, 0), "attn_sink": 3 * noise(4), "scale": 0.05}
    given |= {"head_dim": 512, "nope_head_dim": 448, "rope_head_dim": 64}
    quick, theirs = torch.empty_like(q), torch.empty_like(q)
    rocm_sparse_attn(q=q, kv=kv, output=quick, **given)
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        inspect.unwrap(rocm_sparse_attn_prefill)(q=q, kv=kv, output=theirs, **given)
    torch.testing.assert_close(quick, theirs, atol=0.02, rtol=0.02)


@triton.jit
def _scaled_product(x, x_scales, w, w_scales, out, ROWS: tl.constexpr):
    first = tl.program_id(0) * 16
    rows, columns, groups = first + tl.arange(0, 16), tl.arange(0, 16), tl.arange(0, 2)
    left = tl.make_tensor_descriptor(x, [ROWS, 32], [32, 1], [16, 32]).load([first, 0])
    right = tl.load(w + columns[None, :] * 32 + tl.arange(0, 32)[:, None])
    left_scales = tl.load(x_scales + rows[:, None] * 2 + groups, rows[:, None] < ROWS, 0)
    right_scales = tl.load(w_scales + columns[:, None] * 2 + groups)
    product = tl.dot_scaled(left, left_scales, "e2m1", right, right_scales, "e2m1")
    tl.make_tensor_descriptor(out, [ROWS, 16], [16, 1], [16, 16]).store([first, 0], product)


def test_descriptors_and_scaled_products_are_interpreted():
    x, w, out = quantize_mxfp4(noise(20, 64)), quantize_mxfp4(noise(16, 64)), torch.empty(20, 16)
    _scaled_product[(2,)](*x, *w, out, 20)
    assert torch.allclose(out, dequantize_mxfp4(*x) @ dequantize_mxfp4(*w).T, atol=1e-4)
