"""The stand-ins refuse what AITER refuses, and go wrong where it would."""

import pytest
import torch

from vrepro_backends.emulation.aiter import attention as aiter_attention
from vrepro_backends.emulation.aiter import gemm as aiter_gemm
from vrepro_backends.emulation.aiter import indexer as aiter_indexer
from vrepro_backends.emulation.aiter import moe as aiter_moe
from vrepro_backends.emulation.aiter import quant as aiter_quant
from vrepro_backends.emulation.aiter.shuffle import shuffle_scale, shuffle_weight
from vrepro_backends.emulation.aiter.table import FP4, FP8, ActivationType, QuantType
from vrepro_backends.ops import quantization
from vrepro_backends.ops.experts import expert_mlps


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noise(*shape):
    return torch.randn(shape).bfloat16()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def distance(ours, exact):
    return float((ours.float() - exact.float()).norm() / exact.float().norm())


def decode(q, kv_indptr=(0, 3), queries=1, **options):
    out, cache = torch.zeros(*q.shape[:2], 32), torch.linspace(-1, 1, 256).sin().view(4, 1, 1, 64).bfloat16()
    lists = (ints(0, queries), ints(*kv_indptr), ints(0, 1, 2, 3), ints(1))
    aiter_attention.mla_decode_fwd(
        q, cache.to(FP8) if q.dtype == FP8 else cache, out, *lists, queries, **options
    )
    return out


def route(logits, bias, groups):
    weights, ids = torch.empty(len(logits), 2), torch.empty(len(logits), 2, dtype=torch.int32)
    aiter_moe.biased_grouped_topk(logits, bias, weights, ids, groups, 1, True)
    return ids


def attend(q, starts=None):
    starts = ints(0, len(q)) if starts is None else starts
    return aiter_attention.flash_attn_varlen_func(q, q, q, starts, starts)


def logits(heads, **options):
    keys = noise(8, 128).to(FP8), torch.ones(8)
    q = noise(1, heads, 128).to(FP8)
    return aiter_indexer.fp8_mqa_logits(q, *keys, torch.ones(1, heads), ints(2), ints(5), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: decode(noise(1, 12, 64)), "gqa:12"),
        (lambda: decode(noise(1, 16, 64).half()), "float16"),
        (lambda: decode(noise(1, 16, 128)[..., :64]), "is_contiguous"),
        (lambda: decode(noise(1, 16, 64).to(FP8)), "requires q_scale"),
        (lambda: route(noise(3, 18), noise(18), 9), "num_expert_group: 9"),
        (lambda: logits(24), "heads should be power of 2"),
        (lambda: shuffle_weight(noise(24, 32)), "24 % 16"),
        (lambda: decode(noise(1, 24, 64).to(FP8), work_meta_data=ints(0, 0)), "nhead=24"),
        (lambda: attend(noise(2, 1, 264)), "at most 256"),
        (lambda: attend(noise(2, 1, 12)), "multiple of 8"),
        (lambda: attend(noise(2, 1, 8), torch.tensor([0, 2])), "int32"),
        (
            lambda: aiter_moe.fused_moe(noise(1, 64), noise(2, 96, 64), noise(2, 64, 32), None, None),
            "Invalid MoE",
        ),
    ],
)
def test_what_aiter_aborts_on_is_refused(call, message):
    with pytest.raises((AssertionError, RuntimeError), match=message) as caught:
        call()
    assert "as AITER 0.1." in caught.value.__notes__[0]


def test_a_bias_is_read_in_the_type_of_the_logits():
    scores, bias = noise(32, 8), noise(8)
    assert torch.equal(route(scores, bias, 1), route(scores.float(), bias.float(), 1))
    assert not torch.equal(route(scores, bias, 1), route(scores, bias.float(), 1))


def test_logits_that_aiter_leaves_unwritten_win_any_top_k():
    assert logits(16).argmax() in (2, 3, 4)
    assert logits(16, clean_logits=False).topk(5).indices.sort().values.tolist() == [[0, 1, 5, 6, 7]]


def test_a_schedule_for_other_lengths_is_noticed():
    schedule = torch.zeros(2, dtype=torch.uint64)
    aiter_attention.get_mla_metadata_v1(ints(0, 1), ints(0, 3), ints(1), 24, 1, True, schedule)
    decode(noise(1, 24, 64), work_meta_data=schedule)  # gfx950 takes any count of bf16 heads from 16 up
    with pytest.raises(AssertionError, match="stale"):
        decode(noise(1, 16, 64), (0, 4), work_meta_data=schedule)


def test_each_of_a_sequences_queries_sees_only_the_keys_up_to_its_own():
    q = noise(2, 16, 64)
    one_by_one = torch.cat([decode(q[:1], (0, 3)), decode(q[1:], (0, 4))])
    torch.testing.assert_close(decode(q, (0, 4), queries=2), one_by_one)


@pytest.mark.parametrize("shuffles", [0, 1, 2])
def test_experts_are_right_only_if_they_were_shuffled_once(shuffles):
    hidden, first, second = noise(5, 64), noise(4, 64, 64) / 8, noise(4, 64, 32) / 8
    routes = torch.rand(5, 2), torch.randint(4, (5, 2))
    exact = expert_mlps(hidden, first, second, *routes)
    for _ in range(shuffles):
        first, second = shuffle_weight(first), shuffle_weight(second)
    error = distance(aiter_moe.fused_moe(hidden, first, second, *routes), exact)
    assert error == 0 if shuffles == 1 else error > 0.5


def test_a_shuffled_tile_holds_16_bytes_of_each_of_16_rows():
    shuffled = shuffle_weight(torch.arange(16 * 32).view(16, 32).short())
    assert shuffled.is_shuffled and shuffled.flatten()[:10].tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 32, 33]


@pytest.mark.parametrize("pairs", [False, True])
def test_mxfp4_experts_match_the_same_weights_in_fp32(pairs):
    hidden, routes = noise(5, 256), (torch.rand(5, 2), torch.randint(2, (5, 2)))
    sizes = torch.rand(2, 256, 1) * 4  # so that the scales differ
    (first, first_scales), (second, second_scales) = packed = [
        quantization.quantize_mxfp4(noise(2, 256, columns) * sizes / 16) for columns in (256, 128)
    ]
    exact = expert_mlps(hidden, *(quantization.dequantize_mxfp4(*one) for one in packed), *routes)
    weights = (
        shuffle_weight(first.view(FP4), is_guinterleave=pairs, gate_up=True),
        shuffle_weight(second.view(FP4)),
    )
    scales = (
        shuffle_scale(first_scales.flatten(0, 1), 2, pairs, True),
        shuffle_scale(second_scales.flatten(0, 1)),
    )
    how = (None, ActivationType.Silu, QuantType.per_1x32, False)
    mode = "interleave" if pairs else "separated"
    ours = aiter_moe.fused_moe(hidden, *weights, *routes, *how, *scales, gate_mode=mode)
    assert distance(ours, exact) < (
        1e-6 if pairs else 0.3
    )  # Only the second form rounds activations to 4 bits.


def test_mxfp4_rounds_to_the_nearest_value_and_ties_to_even():
    values = torch.zeros(32)
    values[:10] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.3, -5.1])
    packed, scale = quantization.quantize_mxfp4(values * 8)
    assert scale.tolist() == [130] and packed[0] == 7
    assert (quantization.dequantize_mxfp4(packed, scale)[:10] / 8).tolist() == [
        6,
        0,
        1,
        1,
        2,
        2,
        4,
        4,
        -0.5,
        -6,
    ]


@pytest.mark.parametrize("tokens", [6, 3])  # With 3, the table of scales is square.
def test_the_preshuffled_gemm_needs_its_activation_scales_transposed(tokens):
    sizes = torch.linspace(0.1, 2, 3 * tokens).view(tokens, 3).repeat_interleave(128, 1)
    x, weight = noise(tokens, 384) * sizes.bfloat16(), noise(128, 384)
    values, scales = quantization.quantize_fp8(weight, (128, 128), FP8)
    errors = []
    for transpose in (True, False):
        rows, row_scales = aiter_quant.get_hip_quant(QuantType.per_1x128)(
            x, quant_dtype=FP8, transpose_scale=transpose
        )
        ours = aiter_gemm.gemm_a8w8_blockscale_bpreshuffle(rows, shuffle_weight(values), row_scales, scales)
        errors.append(distance(ours, x.float() @ weight.float().T))
    assert errors[0] < 0.05 < 0.2 < errors[1]


def test_a_sink_is_one_more_key_whose_value_is_zero():
    q, k, v, sinks = torch.randn(1, 2, 8), torch.randn(5, 2, 8), torch.randn(5, 2, 8), torch.randn(2)
    ours = aiter_attention.flash_attn_varlen_func(
        q, k, v, ints(0, 1), ints(0, 5), softmax_scale=1.0, causal=True, window_size=(2, 0), sink_ptr=sinks
    )
    shares = torch.cat([torch.einsum("hd,khd->hk", q[0], k[2:]), sinks[:, None]], dim=1).softmax(dim=1)
    torch.testing.assert_close(ours[0], torch.einsum("hk,khd->hd", shares[:, :3], v[2:]))
