"""`mini/auto` and the comparison with a reference, on real vLLM."""

import json
from pathlib import Path

import pytest

from tests.e2e import dry_configs as configs
from tests.support.command import ROOT

pytestmark = pytest.mark.slow
extended = pytest.mark.extended
MISTRAL = configs.LLAMA_8B | {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "sliding_window": 4096,
}
HERE = Path(__file__).parent
MTP = {"speculative-config": {"method": "mtp", "num_speculative_tokens": 1}}
SPARSE_LAYERS = [0] * 3 + [1] * 57
MINIMAX_M3 = {
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "model_type": "minimax_m3_vl",
    "dtype": "bfloat16",
    "vision_config": {
        **{
            "num_hidden_layers": 32,
            "hidden_size": 1280,
            "intermediate_size": 5120,
            "num_attention_heads": 16,
        },
        **{"num_channels": 3, "patch_size": 14, "layer_norm_eps": 1e-5},
        "img_token_compression_config": {"spatial_merge_size": 2, "temporal_patch_size": 2},
    },
    # transformers' defaults for the type are the published model's sizes.
    "text_config": {
        **{"model_type": "minimax_m3_vl_text", "hidden_act": "swigluoai", "moe_layer_freq": SPARSE_LAYERS},
        **{"n_shared_experts": 1, "use_routing_bias": True, "scoring_func": "sigmoid"},
        "partial_rotary_factor": 0.5,
        "sparse_attention_config": {
            **{"sparse_index_dim": 128, "sparse_num_index_heads": 4, "sparse_topk_blocks": 16},
            **{"sparse_block_size": 128, "sparse_init_block": 0, "sparse_local_block": 1},
            **{"use_sparse_attention": True, "sparse_score_type": "max"},
            **dict.fromkeys(("sparse_attention_freq", "sparse_disable_index_value"), SPARSE_LAYERS),
        },
    },
}
SMALL = {"tensor-parallel-size": 1, "max-model-len": 2048, "max-num-batched-tokens": 512, "max-num-seqs": 4}


@pytest.fixture
def shrunk(run, tmp_path):
    def shrunk(config, flags, env, *arguments, reference="transformers", gpu="MI355X"):
        scenario = {
            "name": "shrunk",
            "model": configs.write(tmp_path / "model", config),
            "env": {"VLLM_ROCM_USE_AITER": 1} | env,
            "flags": {"tensor-parallel-size": 8} | flags,
            "steps": [{"logprobs": {"reference": reference}}],
            "profiles": {"mini": {"model": "mini/auto", "describe": gpu, "flags": SMALL}},
        }
        return run(scenario, "--profile", "mini", *arguments)

    return shrunk


def test_a_real_config_in_block_fp8_with_mtp_agrees_with_transformers(shrunk):
    done = shrunk(configs.DEEPSEEK_R1 | {"norm_topk_prob": True}, MTP, {})
    assert done.failure is None
    step = done.result["steps"][0]["metrics"]
    assert step["reference"].startswith("transformers") and 0 < step["score"] < 1
    assert {"three chunks", "a cached prefix", "batched decode"} <= set(step["covered"])
    assert step["accepted_drafts"] is not None
    assert done.result["ops"]["experts"] == ["aiter-stand-in"]
    assert any("layers 0, 3 of the model's 61" in sentence for sentence in done.result["deviations"])
    assert done.result["fixtures"]


@pytest.mark.parametrize(("narrowest", "exit_code"), [(1024, 125), pytest.param(8192, 1, marks=extended)])
def test_a_constructors_error_is_the_builds_only_if_the_real_config_gives_it(shrunk, narrowest, exit_code):
    done = shrunk(
        configs.LLAMA_8B, {}, {"NARROWEST": narrowest}, "--patch", HERE / "small-width-mutation.patch"
    )
    assert done.exit_code == exit_code
    assert "too narrow" in done.failure["title"]


def test_the_plain_paths_are_a_reference_that_names_its_blind_spot(shrunk):
    done = shrunk(configs.LLAMA_8B, {"attention-backend": "ROCM_AITER_FA"}, {}, reference="plain")
    assert done.failure is None
    step = done.result["steps"][0]["metrics"]
    assert step["reference"] == "vLLM's plain paths" and 0 < step["score"] < 1
    assert any("code that both sides share" in sentence for sentence in done.result["deviations"])
    assert done.result["ops"]["dense_attention"] == ["aiter-stand-in"], (
        "the reference's ops are not the run's"
    )


@extended
def test_a_model_that_transformers_cannot_name_is_derived_from_vllm(shrunk):
    done = shrunk(configs.DEEPSEEK_V4_FLASH, MTP, {}, reference="auto")
    assert done.failure is None
    assert done.result["steps"][0]["metrics"]["reference"].startswith("vLLM's plain paths")
    assert any("derived from vLLM's own modules" in sentence for sentence in done.result["deviations"])


@extended
@pytest.mark.parametrize(
    ("revert", "release", "gpu", "config", "flags", "title"),
    [
        (
            "mla-schedule-types",
            "0.31.0",
            "MI355X",
            configs.KIMI_K2,
            {"tensor-parallel-size": 2, "kv-cache-dtype": "fp8"},
            "other heads or types",
        ),
        ("sparse-schedule-key", "0.31.0", "MI325X", configs.GLM_5, {}, "schedule is stale"),
        (
            "drafts-without-rope",
            "0.35.0",
            "MI355X",
            json.loads((ROOT / "examples/reports/glm-5.3-flash/config.json").read_text()),
            MTP | {"tensor-parallel-size": 4, "language-model-only": True},
            "reads rows of 576",
        ),
    ],
)
def test_undoing_a_fix_breaks_a_contract_of_aiter(shrunk, revert, release, gpu, config, flags, title):
    settings = config | {"norm_topk_prob": True}, flags, {}, "--build", release
    bad = shrunk(*settings, "--patch", HERE / "reverts" / f"{revert}.patch", gpu=gpu)
    assert bad.exit_code == 1 and title in bad.failure["title"]
    assert shrunk(*settings, gpu=gpu).failure is None


@extended
def test_fused_shared_experts_are_lost_in_triton_on_the_release_that_had_it(shrunk):
    settings = (
        MINIMAX_M3,
        {"moe-backend": "triton", "block-size": 128, "attention-backend": "TRITON_ATTN"},
        {"VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": 1},
    )
    bad, good = (shrunk(*settings, "--build", release, gpu="MI325X") for release in ("0.27.0", "0.30.0"))
    assert (bad.exit_code, good.exit_code) == (1, 0)
    assert "Out of range float values" in bad.failure["title"]  # Memory that nothing wrote holds NaN.


@extended
def test_a_window_that_is_one_key_short_fails_on_the_release_that_had_it(shrunk):
    settings = MISTRAL, {"attention-backend": "ROCM_ATTN"}, {"VLLM_ROCM_USE_AITER": 0}
    bad, good = (shrunk(*settings, "--build", release) for release in ("0.31.0", "0.32.0"))
    assert (bad.exit_code, good.exit_code) == (1, 0)
    assert bad.failure["title"].endswith("first in layer 0's attention")
    assert bad.result["fixtures"] == good.result["fixtures"]


@extended
def test_fused_shared_experts_fail_to_load_on_the_release_that_had_it(shrunk):
    settings = configs.GLM_5, {}, {"VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": 1}
    bad, good = (shrunk(*settings, "--build", release) for release in ("0.31.0", "0.32.0"))
    assert (bad.exit_code, good.exit_code) == (1, 0)
    assert "KeyError" in bad.failure["title"] and "shared_experts.down_proj" in bad.failure["title"]


@extended
@pytest.mark.parametrize("release", ["0.26.0", "0.35.0"])
def test_earlier_releases_agree_with_transformers(shrunk, release):
    done = shrunk(configs.DEEPSEEK_R1 | {"norm_topk_prob": True}, {}, {}, "--build", release)
    assert done.failure is None
    assert 0 < done.result["steps"][0]["metrics"]["score"] < 1


@extended
@pytest.mark.parametrize("all_to_all", ["allgather_reducescatter", "mori_high_throughput"])
def test_data_parallel_experts_agree_with_transformers(run, all_to_all):
    flags = SMALL | {"data-parallel-size": 2, "enable-expert-parallel": True, "all2all-backend": all_to_all}
    scenario = {"name": "replicas", "model": "mini/deepseek", "describe": "MI355X", "flags": flags}
    scenario |= {"env": {"VLLM_ROCM_USE_AITER": 1}, "steps": [{"logprobs": {"reference": "transformers"}}]}
    assert run(scenario).failure is None


@extended
def test_blocks_come_back_from_the_host_with_their_values(run, tmp_path):
    (script := tmp_path / "loaded.py").write_text(
        "import os, re, urllib.request\n"
        "metrics = urllib.request.urlopen(os.environ['VREPRO_SERVER_URL'] + '/metrics').read().decode()\n"
        "assert float(re.search(r'\\nvllm:external_prefix_cache_hits_total\\S* (\\S+)', metrics)[1]) > 0\n"
    )
    flags = SMALL | {"max-model-len": 1024, "block-size": 16, "num-gpu-blocks-override": 70}
    traffic = {"count": 3, "seed": 1, "prompt_tokens": 600, "output_tokens": 4}
    scenario = {"name": "offload", "model": "mini/llama", "describe": "MI355X"}
    scenario |= {"flags": flags | {"kv-offloading-size": 0.2}, "env": {"VLLM_ROCM_USE_AITER": 1}}
    done = run(scenario | {"steps": [{"requests": traffic}, {"requests": traffic}, {"script": str(script)}]})
    assert done.failure is None
    tokens = [request["token_ids"] for request in done.records("requests.jsonl")]
    assert tokens[:3] == tokens[3:]
