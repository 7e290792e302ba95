"""Which implementation runs, and that the record says so."""

from unittest.mock import MagicMock

import pytest
import torch

from vrepro_backends.ops import aiter_calls, index_cache, indexer, routing, sparse_mla

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def dispatch(plugin, monkeypatch):
    from vrepro_backends.bundled import dispatch

    monkeypatch.delenv("VREPRO_OPS", raising=False)
    torch.manual_seed(0)
    dispatch.preferences.cache_clear()
    yield dispatch
    dispatch.preferences.cache_clear()


@pytest.mark.parametrize(
    ("device", "rocm", "enabled", "expected"),
    [
        (CPU, None, "1", ("torch",)),
        (GPU, None, "1", ("triton", "torch")),  # the `aiter` that a described GPU has is not the real one
        (GPU, "7.0", "0", ("triton", "torch")),
        (GPU, "7.0", "1", ("aiter", "triton", "torch")),
    ],
)
def test_the_default_order(dispatch, monkeypatch, device, rocm, enabled, expected):
    monkeypatch.setattr(torch.version, "hip", rocm)
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", enabled)
    assert dispatch.preferences(device) == expected


def test_an_unknown_choice_is_refused(dispatch, monkeypatch):
    monkeypatch.setenv("VREPRO_OPS", "cuda")
    with pytest.raises(ValueError, match="one of aiter, triton, torch"):
        dispatch.preferences(CPU)


def test_a_kernel_that_declines_gives_way_and_is_not_recorded(dispatch, monkeypatch, ops_recorded):
    monkeypatch.setenv("VREPRO_OPS", "aiter")
    warnings = []
    monkeypatch.setattr(dispatch, "_warn_once", warnings.append)
    dispatch.kernel("moe_routing", "routing.grouped_topk")(torch.randn(2, 9), 2, 3, 1)
    assert ops_recorded() == {("moe_routing", "bundled/torch")}
    assert "1, 2, 4 or 8 groups" in warnings[0]


@pytest.mark.parametrize("form", ["aiter", "triton"])
def test_a_forced_form_runs_and_agrees_with_the_reference(dispatch, monkeypatch, ops_recorded, form):
    """AITER here is the described GPU's stand-in: this checks how we call it, not its kernels."""
    monkeypatch.setenv("VREPRO_OPS", form)

    q, cache, slots = torch.randn(3, 8, 576).bfloat16(), torch.randn(2, 16, 576).bfloat16(), torch.arange(18)
    slots = (
        slots.view(3, 6).masked_fill(torch.tensor([[0, 1, 0, 0, 1, 0], [1] * 6, [0] * 6]).bool(), -1).int()
    )
    out = dispatch.kernel("sparse_mla", "sparse_mla.sparse_mla")(q, cache, slots, 0.04)
    torch.testing.assert_close(out, sparse_mla.sparse_mla(q, cache, slots, 0.04), atol=0.02, rtol=0.02)

    operands = (torch.randn(3, 16, 128).to(torch.float8_e4m3fn), *index_cache.quantize(torch.randn(40, 128)))
    operands += (torch.randn(3, 16), torch.tensor([0, 5, 9]).int(), torch.tensor([3, 40, 9]).int())
    best = dispatch.kernel("indexer", "indexer.indexer_topk")(*operands, torch.zeros(3, 8).int())
    assert best.sort().values.equal(indexer.indexer_topk(*operands, best.clone()).sort().values)

    logits, settings = torch.randn(4, 16), {"bias": torch.randn(16), "routed_scale": 2.5, "shared_experts": 1}
    weights, ids = dispatch.kernel("moe_routing", "routing.grouped_topk")(logits, 3, 8, 2, **settings)
    expected_weights, expected_ids = routing.grouped_topk(logits, 3, 8, 2, **settings)
    torch.testing.assert_close(
        torch.zeros(4, 17).scatter(1, ids.long(), weights),
        torch.zeros(4, 17).scatter(1, expected_ids.long(), expected_weights),
    )

    assert ops_recorded() == {(op, f"bundled/{form}") for op in ("sparse_mla", "indexer", "moe_routing")}


def test_aiter_declines_what_it_would_get_wrong():
    q, slots = torch.zeros(1, 16, 576).bfloat16(), torch.zeros(1, 4).int()
    with pytest.raises(NotImplementedError, match="4 GiB"):
        aiter_calls.sparse_mla(q, torch.empty(4_700_000, 1, 576, dtype=q.dtype, device="meta"), slots, 0.04)
    for groups in (2, 4):
        with pytest.raises(NotImplementedError, match="1 or 8 groups"):
            aiter_calls.grouped_topk(torch.zeros(1, 64), 2, groups, 1, bias=torch.zeros(64))


def test_aiters_indexer_gets_the_variant_of_the_warm_up_whatever_the_batch(dispatch):
    from vrepro_backends.probe.calls import aiter_calls as watching

    with watching("aiter.ops.triton.attention.fp8_mqa_logits") as calls:
        for queries, keys in ((1, 1), (4100, 21)):
            q = torch.randn(queries, 4, 32).to(torch.float8_e4m3fn)
            operands = (q, *index_cache.quantize(torch.randn(keys, 32)), torch.rand(queries, 4))
            operands += (torch.zeros(queries).int(), torch.arange(queries).int() % keys + 1)
            best = aiter_calls.indexer_topk(*operands, torch.zeros(queries, 32).int())
            assert best.sort().values.equal(indexer.indexer_topk(*operands, best.clone()).sort().values)
    sizes = [tuple(map(len, list(call.arguments.values())[:2])) for call in calls]
    assert len(sizes) == 6 and all(rows <= 1024 and rows % 16 == keys % 16 == 0 for rows, keys in sizes)


def test_a_size_that_triton_lacks_goes_to_torch(dispatch, monkeypatch, ops_recorded):
    monkeypatch.setenv("VREPRO_OPS", "triton")
    q, cache, slots = torch.randn(1, 2, 552), torch.randn(1, 16, 552), torch.arange(4)[None].int()
    dispatch.kernel("sparse_mla", "sparse_mla.sparse_mla")(q, cache, slots, 0.04)
    operands = (torch.randn(1, 4, 48).to(torch.float8_e4m3fn), *index_cache.quantize(torch.randn(4, 48)))
    operands += (torch.randn(1, 4), torch.tensor([0]).int(), torch.tensor([4]).int())
    dispatch.kernel("indexer", "indexer.indexer_topk")(*operands, torch.zeros(1, 2).int())
    assert ops_recorded() == {("sparse_mla", "bundled/torch"), ("indexer", "bundled/torch")}


def test_a_models_own_indexer_class_is_handed_back_on_the_record(configure, ops_recorded):
    configure("glm-dsa")
    from vllm.model_executor.layers.rocm_paged_mxfp4_indexer import RocmSparseAttnIndexer

    RocmSparseAttnIndexer(MagicMock(), 128, "ue8m0", 64, 128, 1024, 1024, torch.zeros(1, 64).int())
    assert ops_recorded() == {("indexer", "vllm")}


def test_a_layer_that_we_cannot_serve_goes_back_to_vllm_on_the_record(configure, ops_recorded):
    from vllm.v1.attention.selector import get_attn_backend

    configure("deepseek", attention_backend="TRITON_ATTN")
    assert get_attn_backend(64, torch.bfloat16, "auto").__module__ == "vrepro_backends.bundled.dense"
    assert not ops_recorded()
    assert get_attn_backend(64, torch.bfloat16, "auto", attn_type="encoder_only").get_name() == "TRITON_ATTN"
    assert ops_recorded() == {("dense_attention", "vllm")}
