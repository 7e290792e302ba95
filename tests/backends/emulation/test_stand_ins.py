"""Stand-ins against the Triton kernels of vLLM that they replace, or that do the same job as AITER's."""

import importlib
import inspect

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from vrepro_backends.emulation.aiter import attention as aiter_attention
from vrepro_backends.emulation.aiter import indexer as aiter_indexer
from vrepro_backends.emulation.aiter import moe as aiter_moe
from vrepro_backends.emulation.interpreter.launch import run
from vrepro_backends.emulation.vllm_ops import attention as triton_ops
from vrepro_backends.emulation.vllm_ops import cache as cache_ops
from vrepro_backends.emulation.vllm_ops import layers as compiled
from vrepro_backends.emulation.vllm_ops import moe as moe_ops
from vrepro_backends.emulation.vllm_ops import queries as query_ops


@pytest.fixture(autouse=True)
def interpret_in_lockstep(monkeypatch):
    monkeypatch.setattr(InterpretedFunction, "run", run)
    torch.manual_seed(0)


def unpatched(name):
    """A module of vLLM as written, even if an engine in this process has had it patched."""
    spec = importlib.util.spec_from_file_location(f"{name}_unpatched", importlib.import_module(name).__file__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def noise(*shape):
    return torch.randn(shape).bfloat16()


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours.float(), theirs.float(), atol=0.02, rtol=0.02)


def assert_same_fp8(ours, theirs):
    # Another order of fp32 sums may round a rare value the other way.
    assert (ours.float() != theirs.float()).float().mean() < 0.002


@pytest.mark.parametrize("interleaved", [True, False])
def test_rotating_queries(interleaved):
    kernels = unpatched("vllm.models.deepseek_v32.common.kernels")
    cos_sin = noise(50, 64)
    arguments = (torch.tensor([3, 49, 0]), noise(3, 4, 64), cos_sin, noise(3, 2, 128), cos_sin)
    arguments += (noise(3, 4, 512), torch.ones(1), noise(3, 2), 0.3, 0.7)
    ours = query_ops.rotate_queries(*arguments, index_rope_interleave=interleaved)
    theirs = kernels.fused_q(*arguments, index_rope_interleave=interleaved, quantize_mqa=False)
    assert_same_fp8(ours[0], theirs[0])
    torch.testing.assert_close(ours[1:], theirs[1:])


def test_hadamard_queries():
    q = noise(70, 128)
    theirs = unpatched("vllm.models.glm5next.nvidia.ops.kpool_compress").fwht128_quant_fp8(q)
    ours = query_ops.fwht128_quant_fp8(q)
    assert_same_fp8(ours[0], theirs[0])
    assert torch.equal(ours[1], theirs[1])


def test_mla_decode_by_both_stand_ins():
    kernel = unpatched("vllm.v1.attention.ops.triton_decode_attention").decode_attention_fwd
    q, cache, table, lengths = (
        noise(2, 16, 576),
        noise(4, 16, 1, 576),
        integers([3, 1], [2, 0]),
        integers(21, 5),
    )
    results = []
    for decode in (kernel, triton_ops.decode_attention_fwd):
        out, lse = torch.zeros(2, 16, 512, dtype=q.dtype), torch.zeros(2, 16)
        decode(q, cache, cache[..., :512], out, lse, table, lengths, torch.empty(2, 16, 2, 513), 2, 0.05, 16)
        results.append((out, lse))
    assert_close(results[1][0], results[0][0])
    assert_close(results[1][1], results[0][1])

    slots, out = integers(*range(48, 64), *range(16, 21), *range(32, 37)), torch.empty_like(out)
    paging = (integers(0, 1, 2), integers(0, 21, 26), slots, integers(1, 1))
    aiter_attention.mla_decode_fwd(q, cache.view(-1, 1, 1, 576), out, *paging, 1, sm_scale=0.05)
    assert_close(out, results[0][0])


def test_paged_attention_reads_what_the_cache_op_wrote():
    from vllm.v1.attention.ops.prefix_prefill import context_attention_fwd

    q, k, v, one = noise(7, 4, 64), noise(27, 2, 64), noise(27, 2, 64), torch.ones(())
    caches = torch.zeros(3, 2, 8, 16, 8, dtype=q.dtype), torch.zeros(3, 2, 64, 16, dtype=q.dtype)
    cache_ops.reshape_and_cache(k, v, *caches, torch.tensor([*range(32, 48), *range(11)]), "auto", one, one)
    batch = (integers([2, 0]), integers(0, 7), integers(27))
    ours, theirs = torch.zeros(2, 7, 4, 64, dtype=q.dtype)
    triton_ops.chunked_prefill_paged_decode(q, ours, "auto", *caches, *batch, one, one, 0.125)
    context_attention_fwd(q, k[20:], v[20:], theirs, "auto", *caches, *batch, 27, 7, one, one, sm_scale=0.125)
    assert_close(ours, theirs)


def test_paged_indexer_logits_read_vllms_shuffled_cache():
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse as sparse

    cache = torch.zeros(3, 16, 132, dtype=torch.uint8)
    sparse.indexer_k_quant_and_cache_triton(noise(48, 128), cache, torch.arange(48), 128, "ue8m0")
    q, weights = noise(1, 1, 4, 128).to(sparse.FP8_DTYPE), torch.randn(1, 4)
    paging, ours = (integers(20), integers([2, 1])), torch.empty(1, 32)
    aiter_indexer.deepgemm_fp8_paged_mqa_logits(
        q, cache[:, :, None], weights, ours, *paging, 32, Preshuffle=True, KVBlockSize=16
    )
    theirs = sparse.fp8_paged_mqa_logits_torch(q, cache[:, :, None], weights, *paging, 32, shuffled=True)
    assert_close(ours[:, :20], theirs[:, :20])


def test_paged_indexer_logits_mask_the_last_chunk_and_leave_the_rest():
    cache, table = torch.zeros(64, 1, 1, 132, dtype=torch.uint8), torch.arange(64).view(2, 32)
    q, out = noise(2, 2, 4, 128).to(torch.float8_e4m3fn), torch.full((4, 32), 7.0)
    aiter_indexer.deepgemm_fp8_paged_mqa_logits(
        q, cache, torch.randn(4, 4), out, integers(3, 17), table, 32, ChunkK=8
    )
    for row, (seen, written) in zip(out.tolist(), [(2, 8), (3, 8), (16, 24), (17, 24)], strict=True):
        assert row == [0] * seen + [-torch.inf] * (written - seen) + [7] * (32 - written)


def test_aiters_prefill_top_k_counts_columns_and_vllms_counts_from_the_rows_start():
    logits, bounds = torch.tensor([[9.0, 1, 5, 9]]), (integers(1), integers(3))
    aiters, vllms = torch.empty(2, 1, 3, dtype=torch.int32)
    aiter_indexer.top_k_per_row_prefill(logits, *bounds, aiters, None, 1, 4, 1, k=3)
    compiled.top_k_per_row_prefill(logits, *bounds, vllms, 1, 4, 1, 3)
    assert (aiters.tolist(), vllms.tolist()) == ([[2, 1, -1]], [[1, 0, -1]])


def test_attention_merged_over_two_sets_of_keys_is_attention_over_both():
    q, k, v = noise(5, 2, 16), noise(12, 2, 16), noise(12, 2, 16)

    def attend(keys, causal):
        starts = integers(0, 5), integers(0, len(k[keys]))
        return aiter_attention.flash_attn_varlen_func(
            q, k[keys], v[keys], *starts, causal=causal, return_lse=True
        )

    out, lse = torch.empty_like(q), torch.empty(2, 5)
    compiled.merge_attn_states(out, lse, *attend(slice(7), False), *attend(slice(7, 12), True))
    whole = attend(slice(12), True)
    assert_close(out, whole[0])
    assert_close(lse, whole[1])


@pytest.mark.parametrize("shared_experts", [0, 1])
def test_a_shared_expert_is_reported_only_when_vllm_made_room_for_it(monkeypatch, shared_experts):
    reported = []
    monkeypatch.setattr(aiter_moe, "stand_in_ran", lambda op, implementation: reported.append(op))
    weights, ids = (
        torch.ones(3, 2 + shared_experts),
        torch.full((3, 2 + shared_experts), 8, dtype=torch.int32),
    )
    aiter_moe.biased_grouped_topk(noise(3, 8), noise(8), weights[:, :2], ids[:, :2], 2, 1, True, 2.5)
    assert ("shared_expert" in reported) == bool(shared_experts)
    torch.testing.assert_close(weights.sum(dim=1), torch.full((3,), 2.5 + shared_experts))


def test_ranks_of_expert_parallelism_add_up_to_the_whole():
    hidden, first, second = torch.randn(5, 32).half(), torch.randn(4, 64, 32) / 6, torch.randn(4, 32, 32) / 6
    routes = torch.rand(5, 2), torch.randint(4, (5, 2))
    low = aiter_moe.fused_moe(hidden, first[:2], second[:2], *routes, integers(1, 1, 0, 0, 0))
    high = aiter_moe.fused_moe(hidden, first[2:], second[2:], *routes, integers(0, 0, 1, 1, 0))
    torch.testing.assert_close(
        low + high, aiter_moe.fused_moe(hidden, first, second, *routes), atol=2e-3, rtol=0
    )


def test_choices_are_padded_to_blocks_of_one_expert():
    choices, experts, count = (torch.empty(size, dtype=torch.int32) for size in (10, 5, 1))
    moe_ops.moe_align_block_size(integers([2, 0], [2, 3], [2, 0]), 4, 2, choices, experts, count)
    assert choices.tolist() == [1, 5, 0, 2, 4, 6, 3, 6, 6, 6]
    assert (experts.tolist(), count.item()) == ([0, 2, 2, 3, -1], 8)


@pytest.mark.parametrize("device", ["cpu", "meta"])  # nothing can be read from `meta`, as under capture
def test_aligning_leaves_out_other_ranks_experts_without_reading_the_ids(device):
    ids, held = integers([2, 0], [-1, 3], [2, 1]).to(device), integers(-1, -1, 0, 1).to(device)
    choices, experts, count = (torch.empty(size, dtype=torch.int32, device=device) for size in (7, 4, 1))
    moe_ops.moe_align_block_size(ids, 4, 2, choices, experts, count, held)
    if device == "cpu":
        assert (choices.tolist(), experts.tolist(), count.item()) == (
            [0, 4, 3, 6, 6, 6, 6],
            [0, 1, -1, -1],
            4,
        )


def test_vllm_finds_the_parameters_that_it_looks_for():
    import aiter.mla
    from vllm.v1.attention.ops.rocm_aiter_mla_sparse import paged_mqa_logits_module

    assert paged_mqa_logits_module() is not None
    assert {"q_scale", "kv_scale"} <= inspect.signature(aiter.mla.mla_decode_fwd).parameters.keys()


def test_group_quantization_keeps_each_groups_own_range():
    values = noise(3, 256) * torch.tensor([1e-3, 50]).repeat_interleave(128).bfloat16()
    out, scales = torch.empty(3, 256, dtype=torch.float8_e4m3fn), torch.empty(3, 2)
    compiled.per_token_group_fp8_quant(values, out, scales, 128, 1e-10, -448, 448, True)
    assert torch.equal(scales, scales.log2().round().exp2())
    restored = out.float() * scales.repeat_interleave(128, dim=1)
    torch.testing.assert_close(restored, values.float(), rtol=2**-4, atol=scales.min().item())


def test_the_quantized_activation_is_the_plain_one_within_fp8():
    gate_up, plain = noise(3, 512), torch.empty(3, 256)
    compiled.silu_and_mul(plain, gate_up.float())
    out, scales = torch.empty(3, 256, dtype=torch.float8_e4m3fn), torch.empty(2, 3).T
    compiled.silu_and_mul_per_block_quant(out, gate_up, scales, 128, None, True)
    restored = out.float() * scales.repeat_interleave(128, dim=1)
    torch.testing.assert_close(restored, plain, rtol=2**-4, atol=scales.max().item() * 2**-9)
    scale = plain.abs().max() / 448
    compiled.silu_and_mul_quant(out, gate_up, scale)
    torch.testing.assert_close(out.float() * scale, plain, rtol=2**-4, atol=scale.item() * 2**-9)
