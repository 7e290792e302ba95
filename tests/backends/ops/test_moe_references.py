"""Routing and expert MLPs against plain Python, one token at a time."""

import pytest
import torch

from vrepro_backends.ops import experts
from vrepro_backends.ops.routing import grouped_topk


def route(scores, bias, top_k, groups, top_groups):
    merit = [score + extra for score, extra in zip(scores, bias or [0] * len(scores), strict=True)]
    size = len(scores) // groups
    members = [range(first, first + size) for first in range(0, len(scores), size)]
    members.sort(key=lambda group: -sum(sorted(merit[e] for e in group)[-2 if bias else -1 :]))
    chosen = sorted((e for group in members[:top_groups] for e in group), key=lambda e: -merit[e])[:top_k]
    return {expert: scores[expert] / sum(scores[e] for e in chosen) for expert in chosen}


@pytest.mark.parametrize(("scoring", "biased"), [("sigmoid", True), ("sigmoid", False), ("softmax", False)])
def test_grouped_top_k_appends_the_shared_experts_unscaled(scoring, biased):
    logits, bias = torch.randn(50, 32), torch.randn(32) if biased else None
    weights, ids = grouped_topk(
        logits, 4, 8, 3, bias=bias, scoring=scoring, routed_scale=2.5, shared_experts=2
    )

    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    scores = logits.sigmoid() if scoring == "sigmoid" else logits.softmax(-1)
    for row in range(50):
        routed = route(scores[row].tolist(), bias.tolist() if biased else None, 4, 8, 3)
        expected = {expert: 2.5 * weight for expert, weight in routed.items()} | {32: 1.0, 33: 1.0}
        assert dict(zip(ids[row].tolist(), weights[row].tolist(), strict=True)) == pytest.approx(expected)


def test_an_unknown_scoring_is_refused():
    with pytest.raises(ValueError, match="sigmoid or softmax"):
        grouped_topk(torch.zeros(1, 4), 1, 1, 1, scoring="tanh")


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_experts_with_block_scaled_fp8_weights_on_one_of_two_ranks(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(experts, "_picks_tokens", lambda _: not as_on_a_gpu)
    hidden, weights, ids = torch.randn(9, 8), torch.rand(9, 3), torch.randint(-1, 6, (9, 3))
    gate_up, down = torch.randn(3, 8, 8).to(torch.float8_e4m3fn), torch.randn(3, 8, 4).to(torch.float8_e4m3fn)
    block_scales, tensor_scales = torch.rand(3, 2, 2), torch.rand(3)

    out = experts.expert_mlps(
        hidden,
        gate_up,
        down,
        weights,
        ids,
        expert_map=torch.tensor([-1, -1, -1, 0, 1, 2]),
        gate_up_scales=block_scales,
        down_scales=tensor_scales,
    )

    expected = torch.zeros(9, 8)
    for token, place in (ids >= 3).nonzero():
        local = ids[token, place] - 3
        first = gate_up[local].float() * torch.kron(block_scales[local], torch.ones(4, 4))
        gate, up = (first @ hidden[token]).chunk(2)
        result = down[local].float() @ (gate * gate.sigmoid() * up) * tensor_scales[local]
        expected[token] += weights[token, place] * result
    torch.testing.assert_close(out, expected)
