"""The Triton grouped top-k against float64."""

import pytest
import torch

from tests.backends.triton.support import needs_gpu, randn, runs_kernels
from vrepro_backends.ops import routing as reference
from vrepro_backends.ops.triton.routing import grouped_topk

pytestmark = runs_kernels

# experts, top k, groups, top groups
SHAPES = {
    "deepseek-v3": (256, 8, 8, 4),
    "one-group": (288, 8, 1, 1),
    "no-powers-of-two": (60, 5, 6, 3),
    "groups-of-one": (8, 2, 8, 3),
}


def exact(scores, bias, top_k, groups, top_groups):
    """One token's experts, best first."""
    merit = scores if bias is None else [score + extra for score, extra in zip(scores, bias, strict=True)]
    size, counted = len(scores) // groups, 1 if bias is None else 2
    members = [range(first, first + size) for first in range(0, len(scores), size)]
    members.sort(key=lambda group: -sum(sorted(merit[expert] for expert in group)[-counted:]))
    return sorted((e for group in members[:top_groups] for e in group), key=lambda e: -merit[e])[:top_k]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("scoring", "biased"), [("sigmoid", True), ("softmax", False)])
def test_experts_and_weights_match_float64(shape, scoring, biased):
    experts, *choice = SHAPES[shape]
    logits, bias = randn(6, experts + 3)[:, 3:], randn(experts) * 0.3 - 1 if biased else None
    options = {"bias": bias, "scoring": scoring, "renormalize": biased, "routed_scale": 2.5}
    options |= {"shared_experts": 2, "shared_weight": 0.4}
    weights, ids = grouped_topk(logits, *choice, **options)

    scores = logits.double().sigmoid() if scoring == "sigmoid" else logits.double().softmax(dim=-1)
    for token, row in enumerate(scores.tolist()):
        chosen = exact(row, bias.tolist() if biased else None, *choice)
        total = sum(row[expert] for expert in chosen) if biased else 1
        assert ids[token].tolist() == [*chosen, experts, experts + 1]
        expected = [2.5 * row[expert] / total for expert in chosen] + [0.4, 0.4]
        assert weights[token].tolist() == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close((weights, ids), reference.grouped_topk(logits, *choice, **options))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy meets NaN
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_padding_tokens_get_real_distinct_experts(value):
    _, ids = grouped_topk(randn(1, 60, dtype=torch.bfloat16).fill_(value), 5, 6, 3, bias=randn(60) * 0)
    assert ids.tolist() == [[0, 1, 2, 3, 4]]


def test_no_tokens():
    weights, ids = grouped_topk(randn(0, 8), 2, 2, 1, shared_experts=1)
    assert weights.shape == ids.shape == (0, 3)


@pytest.mark.parametrize("choice", [(2, 3, 1), (5, 2, 1), (2, 2, 3), (2, 0, 0)])
def test_impossible_choices_are_refused(choice):
    with pytest.raises(ValueError, match="Cannot take"):
        grouped_topk(randn(1, 8), *choice)


@needs_gpu
def test_large_chunk_agrees_with_the_torch_op():
    logits, options = randn(16_384, 256), {"bias": randn(256) * 0.1, "shared_experts": 1}
    weights, ids = grouped_topk(logits, 8, 8, 4, **options)
    expected_weights, expected_ids = reference.grouped_topk(logits, 8, 8, 4, **options)
    same = (ids == expected_ids).all(dim=1)
    assert (~same).sum() <= 8  # two experts within an fp32 rounding of each other may swap
    torch.testing.assert_close(weights[same], expected_weights[same])
