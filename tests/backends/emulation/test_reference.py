"""Quantized checkpoints read back, and how distances from the reference are judged."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.backends.paths import MINIATURES
from vrepro_backends.miniature.checkpoint import quantized, read_weights
from vrepro_backends.miniature.config import DERIVED_FILE
from vrepro_backends.miniature.weights import random_weights
from vrepro_backends.reference import check, follow, model
from vrepro_backends.reference.compare import Distances
from vrepro_backends.reference.protocol import PlainJob
from vrepro_backends.reference.trace import Trace
from vrepro_backends.reference.tracer import bits_of
from vrepro_backends.reference.traffic import Sequence

MATRIX = "model.layers.0.mlp.down_proj"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
MXFP4 = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}}}
_BLOCKS = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}
QUARK_BLOCKS = {"quant_method": "quark", "global_quant_config": {"weight": _BLOCKS}}


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        (FP8 | {"weight_block_size": [128, 128]}, {"weight": (256, 384), "weight_scale_inv": (2, 3)}),
        (
            FP8 | {"activation_scheme": "static"},
            {"weight": (256, 384), "weight_scale": (), "input_scale": ()},
        ),
        (MXFP4, {"weight": (256, 192), "weight_scale": (256, 12)}),
        ({"quant_method": "mxfp8"}, {"weight": (256, 384), "weight_scale_inv": (256, 12)}),
        (QUARK_BLOCKS, {"weight": (256, 384), "weight_scale": (2, 3)}),
        ({"quant_method": "awq", "bits": 4}, {"qweight": (384, 32), "qzeros": (3, 32), "scales": (3, 256)}),
        (
            {"quant_method": "gptq", "bits": 4},
            {"qweight": (48, 256), "qzeros": (3, 32), "scales": (3, 256), "g_idx": (384,)},
        ),
    ],
)
def test_a_checkpoint_has_the_published_layout_and_reads_back(tmp_path, settings, layout):
    matrix = torch.randn(256, 384, generator=torch.Generator().manual_seed(0)).bfloat16()
    stored = quantized({f"{MATRIX}.weight": matrix, "lm_head.weight": matrix}, settings, 0)
    shapes = {name.removeprefix(f"{MATRIX}."): one.shape for name, one in stored.items()}
    assert shapes == layout | {"lm_head.weight": (256, 384)}
    save_file(stored, tmp_path / "model.safetensors")
    read = read_weights(tmp_path, settings, [f"{MATRIX}.weight"])[f"{MATRIX}.weight"]
    # Each block was given a size of its own, so only the directions within a block are the same.
    size = 128 if "qweight" in layout else 32
    assert torch.cosine_similarity(read.view(-1, size), matrix.float().view(-1, size)).min() > 0.97


def test_experts_that_are_published_transposed_read_back_although_they_are_square(tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 2, "num_hidden_layers": 1}
    sizes |= {"vocab_size": 512, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 1}
    config = {"model_type": "qwen3_vl_moe", "text_config": sizes, "vision_config": {"depth": 1}}
    stored, experts = random_weights(config, 0), "model.language_model.layers.0.mlp.experts"
    assert stored[f"{experts}.down_proj"].shape == (2, 32, 64)
    save_file(stored, tmp_path / "model.safetensors")
    read = model.load(tmp_path, config).get_parameter(f"{experts}.gate_up_proj")
    assert torch.equal(read, stored[f"{experts}.gate_up_proj"].float().mT)


def test_the_reference_runs_kda_in_less_memory_than_transformers_and_agrees_with_it(tmp_path):
    config = json.loads((MINIATURES / "glm/config.json").read_bytes())
    save_file(random_weights(config, 0), tmp_path / "model.safetensors")
    reference, tokens = model.Transformers(tmp_path, config), list(range(20, 120))

    def with_bytes_of_decays(call):
        with torch.inference_mode(), torch.profiler.profile(profile_memory=True) as profile:
            logits = call()
        return logits, max(event.self_cpu_memory_usage for event in profile.events() if "exp" in event.name)

    ours, our_bytes = with_bytes_of_decays(lambda: reference.logits(tokens, None))
    theirs, their_bytes = with_bytes_of_decays(
        lambda: reference.model(input_ids=torch.tensor([tokens]), use_cache=False)[0][0]
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert 0 < 4 * our_bytes < their_bytes


def score(errors, strays=0, gain=0):
    sequence = Sequence([], [], {}, {0: "prefill", 40: "past the window"})
    distances = Distances("part", strays=strays)
    for position, error in enumerate(errors):
        distances.add(sequence, position, error, 0.1, gain)
    return distances.score


def test_a_phase_that_is_wrong_is_not_hidden_by_a_longer_one_that_is_right():
    assert score([0.01] * 50) < 1 < score([0.01] * 40 + [0.15] * 10)


def test_one_far_token_fails_unless_routing_may_explain_it():
    errors = [0.01] * 49 + [1.0]
    assert score(errors, strays=2) < 1 < score(errors)


def test_a_small_error_fails_if_it_is_one_of_size():
    assert score([0.05] * 50) < 1 < score([0.05] * 50, gain=0.03)


def follower(tokens, trace):
    module = torch.nn.Sequential()
    module.layers = torch.nn.ModuleList([torch.nn.ModuleDict({"mlp": torch.nn.Identity()})])
    return follow.Follower(SimpleNamespace(model=module), tokens, trace), module.layers[0].mlp


def test_a_token_that_two_requests_computed_differently_is_ambiguous():
    block, outputs = (0, "MLP"), torch.tensor([[1.0, 0], [1, 0], [0, 1], [0.5, 1]])
    following, mlp = follower(
        [7, 8], Trace({(0, 7): [0, 1], (1, 8): [2, 3]}, {block: outputs}, {block: 16}, 2)
    )
    with following.hooked():
        mlp(torch.eye(2))
    assert (following.found[block].errors, following.found[block].ambiguous) == ({0: 0, 1: 0}, {1})


@pytest.mark.parametrize(
    ("served", "is_taken"), [([0, 2, -1], True), ([0, 1, 2], False), ([0, 9, -1], False)]
)
def test_the_servers_keys_are_taken_only_if_they_could_be_right(served, is_taken):
    block = 0, "attention"
    following, _ = follower([7] * 4, Trace({(3, 7): [0]}, {}, {}, 1, keys={block: torch.tensor([served])}))
    following.block, ours = block, torch.tensor([[1, 3]] * 4)
    following.take_keys(ours, 2)
    assert ours[3].tolist() == ([0, 2] if is_taken else [1, 3])


def test_nan_is_wrong():
    assert score([0.01] * 49 + [float("nan")]) > 1


def compared_with_transformers(folder):
    report, job = check.Report(), PlainJob(folder, {}, [], None, 0, 16)
    check._compare(
        report, check.Request("transformers"), job, {"architectures": ["UnheardOfForCausalLM"]}, None
    )
    return report


def test_an_architecture_that_transformers_lacks_is_said_to_be_unchecked(tmp_path):
    report = compared_with_transformers(tmp_path)
    assert (report.reference, report.failure) == (None, None)
    assert "lacks UnheardOfForCausalLM" in report.unchecked[0]


def test_a_derived_miniature_does_not_pass_without_a_reference(tmp_path):
    (tmp_path / DERIVED_FILE).touch()
    assert "reference: auto" in compared_with_transformers(tmp_path).untestable


def test_scales_of_one_byte_do_not_give_a_block_the_limit_of_four_bits():
    block = torch.nn.Module()
    block.weight = torch.zeros(128, 128, dtype=torch.float8_e4m3fn)
    block.weight_scale_inv = torch.zeros(1, 1, dtype=torch.uint8)
    assert bits_of(block) == 8
    block.weight = block.weight.view(torch.uint8)
    assert bits_of(block) == 4
