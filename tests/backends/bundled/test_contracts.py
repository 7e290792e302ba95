"""The bundled backend's contracts. Each is one that vLLM's ROCm code once broke.

The third, on devices, is in test_devices.py.
"""

import pytest
import torch

FUSION = {"VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": "1"}


def layers(model, has):
    found = [module for module in model.modules() if hasattr(module, has)]
    assert found
    return found


@pytest.mark.parametrize("model", ["glm", "glm-dsa"])
def test_the_sparse_implementation_declares_the_top_k_hook_itself(build, model):
    for layer in layers(build(model, attention_backend="ROCM_AITER_MLA_SPARSE"), "impl"):
        assert type(layer.impl).__module__ == "vrepro_backends.bundled.sparse_mla"
        assert "record_logical_topk_ready" in vars(type(layer.impl))
        layer.impl.record_logical_topk_ready()


@pytest.mark.parametrize(("model", "keys"), [("glm-dsa", 1024), ("glm", 1024 // 4)])
@pytest.mark.parametrize("speculative", [0, 3])
def test_the_decode_logits_workspace_is_bound_when_the_layer_is_built(build, model, keys, speculative):
    from vllm.config import get_current_vllm_config, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.v1.worker.workspace import current_workspace_manager, init_workspace_manager

    drafts = {"method": "ngram", "num_speculative_tokens": speculative} if speculative else None
    built = build(model, max_num_seqs=6, max_num_batched_tokens=512, speculative_config=drafts)
    indexer, config = layers(built, "decode_logits_shape")[-1], get_current_vllm_config()
    q, k = torch.zeros(512, 16, 128, dtype=torch.float8_e4m3fn), torch.zeros(512, 128)
    pooling = {"gate_score": k, "compress_ape": k[:4], "index_kpool": 4, "positions": k[:, 0]}
    init_workspace_manager(q.device)  # an empty one, without what other layers reserved

    # As in vLLM's memory profiling: a full batch, no metadata, and no current config.
    with set_forward_context(None, config), set_current_vllm_config(None):
        indexer(k, q, k, k[:, :16], **(pooling if model == "glm" else {}))

    (reserved,) = current_workspace_manager()._current_workspaces
    assert reserved.nbytes == 6 * (1 + speculative) * keys * 4


@pytest.mark.parametrize(
    ("model", "named"),
    [("deepseek", None), ("deepseek", "TRITON_MLA"), ("glm-dsa", None), ("glm-dsa", "ROCM_AITER_MLA_SPARSE")],
)
@pytest.mark.parametrize("block_size", [1, 8])
def test_an_unsupported_block_size_is_refused(build, model, named, block_size):
    with pytest.raises(ValueError, match=f"block_size {block_size} is not supported.*multiple of 16"):
        build(model, attention_backend=named, block_size=block_size)


@pytest.mark.parametrize("named", [None, "TRITON_ATTN"])
def test_dense_attention_refuses_it_too(configure, named):
    from vllm.v1.attention.selector import get_attn_backend

    configure("deepseek", attention_backend=named, block_size=8)
    with pytest.raises(ValueError, match="block_size 8 is not supported"):
        get_attn_backend(64, torch.bfloat16, "auto")


@pytest.mark.parametrize("model", ["deepseek", "glm-dsa"])
@pytest.mark.parametrize("custom_ops", [["none"], ["all", "-grouped_topk"]])
def test_with_fusion_on_the_shared_expert_is_routed(build, ops_recorded, model, custom_ops):
    built = build(model, env=FUSION, compilation_config={"custom_ops": custom_ops})
    for layer in layers(built, "router"):
        layer.routed_experts.e_score_correction_bias.data.zero_()
        weights, ids = layer.router.select_experts(torch.zeros(5, 1), torch.randn(5, 8))
        assert ids[:, 2:].tolist() == [[8]] * 5
        # What reaches the output: the routed experts scaled, the shared one as it is.
        weights = weights * layer.routed_scaling_factor
        torch.testing.assert_close(weights[:, :2].sum(1), torch.full((5,), 2.5))
        torch.testing.assert_close(weights[:, 2], torch.ones(5))
    assert {("moe_routing", "bundled/torch"), ("shared_expert", "bundled/fused")} <= ops_recorded()


@pytest.mark.parametrize(
    ("model", "env", "why"),
    [
        ("deepseek", {"VLLM_ROCM_USE_AITER": "0"}, "needs VLLM_ROCM_USE_AITER=1"),
        ("glm", {}, "does not fuse it for this model"),  # vLLM fuses Glm5Next on 4 or 8 ranks only
    ],
)
def test_a_fusion_that_would_not_happen_fails_start_up(build, model, env, why):
    with pytest.raises(ValueError, match=f"would not be routed: .*{why}"):
        build(model, env=FUSION | env)
