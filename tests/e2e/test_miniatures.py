"""`mini/auto` and the comparison with transformers, on real vLLM."""

import pytest

from tests.e2e import dry_configs as configs

pytestmark = pytest.mark.slow
extended = pytest.mark.extended
MISTRAL = configs.LLAMA_8B | {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "sliding_window": 4096,
}
SMALL = {"tensor-parallel-size": 1, "max-model-len": 2048, "max-num-batched-tokens": 512, "max-num-seqs": 4}


@pytest.fixture
def shrunk(run, tmp_path):
    def shrunk(config, flags, env, *arguments):
        scenario = {
            "name": "shrunk",
            "model": configs.write(tmp_path / "model", config),
            "env": {"VLLM_ROCM_USE_AITER": 1} | env,
            "flags": {"tensor-parallel-size": 8} | flags,
            "steps": [{"logprobs": {"reference": "transformers"}}],
            "profiles": {"mini": {"model": "mini/auto", "describe": "MI355X", "flags": SMALL}},
        }
        return run(scenario, "--profile", "mini", *arguments)

    return shrunk


def test_a_real_config_in_block_fp8_with_mtp_agrees_with_transformers(shrunk):
    mtp = {"speculative-config": {"method": "mtp", "num_speculative_tokens": 1}}
    done = shrunk(configs.DEEPSEEK_R1 | {"norm_topk_prob": True}, mtp, {})
    assert done.failure is None
    step = done.result["steps"][0]["metrics"]
    assert step["reference"].startswith("transformers") and 0 < step["score"] < 1
    assert {"chunked prefill", "a cached prefix", "batched decode"} <= set(step["covered"])
    assert step["accepted_drafts"] is not None
    assert done.result["ops"]["experts"] == ["aiter-stand-in"]
    assert any("layers 0, 3 of the model's 61" in sentence for sentence in done.result["deviations"])
    assert done.result["fixtures"]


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
@pytest.mark.parametrize("release", ["0.26.0", "0.36.0"])
def test_releases_before_and_after_the_pinned_one_agree_with_transformers(shrunk, release):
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
