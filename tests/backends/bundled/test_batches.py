"""What a served run on one CPU rank never meets: padded graphs and other ranks."""

from types import SimpleNamespace

import torch

FUSION = {"VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": "1"}


def test_speculative_decodes_padded_for_a_graph_get_a_row_a_token(plugin):
    from vrepro_backends.bundled.indexer import _one_row_a_token

    decode = SimpleNamespace(
        decode_lens=torch.tensor([3, 2, 0]),
        seq_lens=torch.tensor([[8, 9, 10], [18, 19, 20], [0, 0, 0]]),
        block_table=torch.tensor([[4], [7], [0]]),
        requires_padding=True,
    )
    lengths, block_table = _one_row_a_token(decode, 7)
    assert lengths.tolist() == [8, 9, 10, 19, 20, 0, 0]
    assert block_table[:5, 0].tolist() == [4, 4, 4, 7, 7]


def test_expert_parallel_ranks_run_the_shared_expert_once_between_them(build):
    from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map

    layer = next(module for module in build("deepseek", env=FUSION).modules() if hasattr(module, "router"))
    layer.routed_experts.e_score_correction_bias.data.zero_()
    logits = torch.randn(7, 8)
    weights, ids = layer.router.select_experts(logits, logits)
    whole = torch.zeros(7, 10).scatter(1, ids.long(), weights)

    summed = torch.zeros(7, 10)
    for rank in range(4):
        layer.router._parallel = SimpleNamespace(use_ep=True, ep_size=4, ep_rank=rank)
        *_, held = determine_expert_map(4, rank, 8, num_fused_shared_experts=1, return_expert_mask=True)
        weights, ids = layer.router.select_experts(logits, logits)
        summed.scatter_add_(1, ids.long(), weights * held[ids])
    torch.testing.assert_close(summed, whole)
