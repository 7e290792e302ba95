"""Dry runs of real vLLM, on configs of the real size."""

import json

import pytest

from tests.e2e import dry_configs as configs
from tests.e2e.dry_configs import shallow
from tests.support.command import ROOT, vrepro
from vrepro.paths import shipped_models
from vrepro.scenario import dump_yaml

pytestmark = pytest.mark.slow
extended = pytest.mark.extended
TRAFFIC = {"count": 2, "concurrency": 2, "prompt_tokens": [100, 300], "output_tokens": 3}
TP8 = {"tensor-parallel-size": 8}
TP2 = {"tensor-parallel-size": 2}
ALL_REDUCE = "rocm_aiter_allreduce_fusion_pass"


@pytest.fixture
def scenario(tmp_path):
    def scenario(config, flags=TP8, aiter=1, **keys):
        model = configs.write(tmp_path / "model", config)
        env, steps = {"VLLM_ROCM_USE_AITER": aiter}, [{"name": "ask", "requests": TRAFFIC}]
        return {"name": "dry", "model": model, "env": env, "flags": flags, "steps": steps} | keys

    return scenario


@pytest.fixture
def dry(run, scenario):
    def dry(config, flags=TP8, *arguments, profile="dry", **keys):
        return run(scenario(config, flags, **keys), "--profile", profile, *arguments)

    return dry


def passed(done):
    assert done.exit_code == 0, done.failure
    return done.result


def test_a_real_recipe_runs_at_its_size_and_says_what_it_skipped(dry):
    flags = TP8 | {"kv-cache-dtype": "fp8", "max-model-len": 32768}
    flags["speculative-config"] = {"method": "mtp", "num_speculative_tokens": 1}
    steps = [{"requests": TRAFFIC}, {"name": "score", "eval": "gsm8k"}]
    result = passed(dry(configs.DEEPSEEK_R1, flags, steps=steps, expect={"accuracy": {"min": 0.9}}))
    weights, kv_cache = (result["metrics"][name] for name in ("weights_gib", "kv_cache_gib"))
    # 685 billion parameters of one byte over eight ranks, and some that every rank holds.
    assert 685e9 / 8 / 2**30 < weights < 86
    assert 0.92 * 288 - 20 < weights + kv_cache < 0.92 * 288
    assert all(
        any("aiter" in one.lower() for one in result["kernels"][job]) for job in ("attention", "experts")
    )
    assert "no value was loaded or checked" in " ".join(result["hardware"]["unchecked"])
    deviations = " ".join(result["deviations"])
    for said in (
        "rank 0 of 8",
        "tokenizer",
        "AITER functions were skipped",
        "score needs values",
        "accuracy",
    ):
        assert said in deviations
    assert result["metrics"]["accuracy"] is None
    assert result["metrics"]["graphs_by_mode"].keys() == {"full", "piecewise"}
    assert result["metrics"]["tensors_loaded"] and "that transformers defines" in deviations
    # Two all-reduces in each of 61 layers, and a few for the embedding, the logits and the draft.
    assert all(122 < work["collectives"] < 135 for work in result["metrics"]["work"].values())
    in_place_of_eval = result["steps"][1]["metrics"]
    assert in_place_of_eval["cached_tokens"] >= in_place_of_eval["chunk_prefix_tokens"] >= 8192
    assert "fused_moe" in result["skipped"]["aiter"] and result["emulation"]["mode"] == "dry"


@extended
@pytest.mark.parametrize(
    ("config", "flags", "rank", "said"),
    [
        (
            configs.QWEN3_30B_FP8,
            {"data-parallel-size": 8, "enable-expert-parallel": True},
            3,
            "rank 3 of 8",
        ),
        (configs.LLAMA_8B, TP2 | {"pipeline-parallel-size": 2}, None, "rank 2 of 4"),
        (configs.LLAMA_8B, TP2 | {"pipeline-parallel-size": 2}, 1, "rank 1 of 4"),
        (
            configs.GLM_5,
            TP2 | {"prefill-context-parallel-size": 2, "kv-cache-dtype": "fp8"},
            None,
            "rank 0 of 4",
        ),
        (
            configs.LLAMA_8B | {"quantization_config": configs.AWQ},
            TP2 | {"attention-backend": "ROCM_AITER_FA"},
            None,
            "flash_attn",
        ),
        (
            configs.LLAMA_8B | {"quantization_config": configs.GPTQ},
            TP2 | {"attention-backend": "ROCM_AITER_UNIFIED_ATTN"},
            None,
            "unified_attention",
        ),
    ],
    ids=["data-parallel", "last-stage", "first-stage", "prefill-context", "awq", "gptq"],
)
def test_parallel_and_quantized_models_serve(dry, config, flags, rank, said):
    result = passed(dry(shallow(config), flags, "--set", f"dry.rank={json.dumps(rank)}"))
    assert said in " ".join(result["deviations"])
    if config.get("quantization_config", {}).get("bits") == 4:
        # Half of two tables of bf16 and of four layers of four bits is 1.19 GiB. In bf16 it is 1.79.
        assert result["metrics"]["weights_gib"] == pytest.approx(1.19, abs=0.05)


@extended
@pytest.mark.parametrize("width", [4096, 2048])
def test_eagle_drafts_tokens(dry, tmp_path, width):
    sizes = {"hidden_size": width, "num_attention_heads": width // 128, "target_hidden_size": 4096}
    draft = configs.write(tmp_path / "draft", configs.LLAMA_EAGLE3 | sizes)
    speculation = {"method": "eagle3", "model": draft, "num_speculative_tokens": 2}
    result = passed(dry(configs.LLAMA_8B, TP8 | {"speculative-config": speculation}))
    assert result["metrics"]["weights_gib"] > 1.9, "the target alone has 1.87 GiB"


@extended
def test_a_request_with_an_image_reaches_the_vision_tower(dry):
    steps = [{"requests": {"prompt_tokens": 20, "output_tokens": 3, "images": 1}}]
    done = dry(configs.QWEN3_VL_8B, TP2, steps=steps)
    assert "one with default settings stood in" in " ".join(passed(done)["deviations"])
    [request] = done.records("requests.jsonl")
    assert request["prompt_tokens"] > 100, "the image's patches count as tokens"


GLM_REPORT = TP8 | {
    "enable-expert-parallel": True,
    "attention-backend": "ROCM_AITER_MLA_SPARSE",
    "max-num-batched-tokens": 16384,
    "max-model-len": 524288,
    "max-num-seqs": 512,
    "block-size": 1024,  # 0.30.0 needs a multiple of 32 pools, and does not round up to one on ROCm
}


@extended
@pytest.mark.parametrize(
    ("patches", "said"),
    [
        ([], "no attribute 'record_logical_topk_ready'"),
        (["declare-topk-hook"], "Out-of-bounds load in _compute_slot_mappings_kernel"),
        (["declare-topk-hook", "skip-tail-slot-mapping"], None),
    ],
)
def test_both_glm_bugs_show_at_the_real_size(dry, patches, said):
    patches = [str(ROOT / f"scenarios/patches/{name}.patch") for name in patches]
    steps = [{"requests": {"prompt_tokens": 20000, "output_tokens": 3}}]
    done = dry(configs.GLM_5_3_FLASH, GLM_REPORT, build="0.30.0", patches=patches, steps=steps)
    assert (done.exit_code == 1 and said in done.failure["title"]) if said else passed(done)


@extended
@pytest.mark.parametrize(
    ("config", "flags", "keys", "bad", "good", "said"),
    [
        (
            shallow(configs.GLM_5),
            TP8 | {"max-model-len": 32768},
            {"describe": "MI300X"},
            "0.26.0",
            "0.27.0",
            "no attribute 'num_decode_tokens'",
        ),
        (
            configs.LLAMA_8B,
            {"kv-cache-dtype": "turboquant_4bit_nc"},
            {"aiter": 0},
            "0.30.0",
            "0.31.0",
            "No KV cache layout satisfies",
        ),
        (
            configs.QWEN3_VL_8B | {"quantization_config": configs.QUARK_WITH_ALGORITHMS},
            TP2,
            {},
            "0.30.0",
            "0.31.0",
            "'dict' object has no attribute 'endswith'",
        ),
    ],
    ids=["sparse-metadata", "turboquant", "quark"],
)
def test_a_reported_bug_fails_and_its_fix_passes(dry, config, flags, keys, bad, good, said):
    done = dry(config, flags, build=bad, **keys)
    assert done.exit_code == 1 and said in done.failure["title"]
    passed(dry(config, flags, build=good, **keys))


def test_every_shipped_recipe_passes(tmp_path, ray_address):
    for name, config in configs.RECIPE_MODELS.items():
        configs.write(tmp_path / "configs" / name.replace("/", "--"), config)
    words = ["sweep", "--tag", "models", "--profile", "dry", "--hf-config", tmp_path / "configs"]
    vrepro(*words, "--retries", "0", "--results", tmp_path / "results", "--address", ray_address)
    results = [json.loads(file.read_text()) for file in (tmp_path / "results").glob("*/result.json")]
    failures = {result["scenario"]: result["failure"] for result in results}
    assert failures == dict.fromkeys(path.stem for path in shipped_models().glob("*.yaml"))


def test_a_server_with_mori_sleep_mode_and_offloading_passes(dry):
    flags = {
        "data-parallel-size": 8,
        "enable-expert-parallel": True,
        "all2all-backend": "mori_high_throughput",
    }
    flags |= {"enable-sleep-mode": True, "kv-offloading-size": 1, "max-model-len": 4096}
    result = passed(dry(shallow(configs.QWEN3_30B_FP8, 2), flags))
    assert "MoRI's all-to-all" in " ".join(result["hardware"]["unchecked"])
    assert "swap_blocks_batch" in result["skipped"]["compiled_op"]


@extended
@pytest.mark.parametrize(
    ("config", "flags", "gpu"),
    [
        (shallow(configs.LLAMA_8B), TP2 | {"pipeline-parallel-size": 2, "kv-offloading-size": 1}, "MI355X"),
        (shallow(configs.DEEPSEEK_R1) | {"num_attention_heads": 48}, TP2, "MI355X"),
        (configs.GPT_OSS, TP8, "MI300X"),
        (configs.GPT_OSS, TP8 | {"enable-expert-parallel": True}, "MI300X"),
    ],
    ids=["connector-with-stages", "24-heads", "gpt-oss-on-gfx942", "and-with-expert-parallelism"],
)
def test_a_healthy_build_passes(dry, config, flags, gpu):
    passed(dry(config, flags, describe=gpu))


@extended
def test_a_kernels_refusal_has_its_words_and_vllms_frame(dry):
    done = dry(shallow(configs.GLM_5), TP8 | {"dtype": "float16", "max-model-len": 4096})
    assert done.exit_code == 1
    assert "unsupport Q dtype" in done.failure["title"] and "(in _rocm_aiter_mla" in done.failure["title"]


@extended
def test_the_indexers_workspace_costs_32_gib_on_its_release(dry):
    flags = TP8 | {"max-model-len": 1 << 20, "max-num-seqs": 16, "max-num-batched-tokens": 8192}
    config = shallow(configs.GLM_5) | {"max_position_embeddings": 1 << 20}
    bad, good = (passed(dry(config, flags, build=build))["metrics"] for build in ("0.31.0", "0.32.0"))
    assert good["kv_cache_gib"] - bad["kv_cache_gib"] == pytest.approx(32, abs=2.5)


@extended
def test_a_model_that_does_not_fit_runs_out_of_memory(dry):
    done = dry(configs.DEEPSEEK_R1, TP2)
    assert (done.exit_code, done.failure["kind"]) == (1, "out_of_memory")


@extended
def test_a_release_that_declares_the_quick_all_reduce_serves(dry):
    assert passed(dry(shallow(configs.DEEPSEEK_R1, 4), TP2, build="0.36.0"))["build"]["version"] == "0.36.0"


@extended
def test_an_architecture_that_the_build_lacks_is_untestable(dry):
    done = dry(configs.GLM_5_3_FLASH, build="0.29.0")
    assert done.exit_code == 125 and "--hf-config" in done.failure["title"]


@extended
def test_a_config_that_needs_absent_remote_code_is_untestable(dry):
    remote = {"model_type": "internlm2", "auto_map": {"AutoConfig": "configuration.InternLM2Config"}}
    done = dry(
        configs.LLAMA_8B | remote | {"architectures": ["InternLM2ForCausalLM"]}, {"trust-remote-code": True}
    )
    assert done.exit_code == 125 and "remote code" in done.failure["title"]


@extended
def test_a_kernel_that_needs_too_much_shared_memory_does_not_compile(dry):
    flags = {"attention-backend": "TRITON_ATTN", "compilation-config": {"mode": 0}}
    mutation = ("--patch", ROOT / "tests/e2e/large-tile-mutation.patch")
    done = dry(shallow(configs.LLAMA_8B, 1), flags, *mutation, profile="dry-compile", describe="MI300X")
    assert (done.exit_code, done.failure["kind"]) == (1, "compile_failure")
    assert "shared memory" in done.failure["excerpt"] and "65536" in done.failure["excerpt"]


@extended
@pytest.mark.parametrize("config", [configs.QWEN3_30B, configs.QWEN3_30B_FP8], ids=["bf16", "fp8"])
def test_fusions_match_as_often_as_vllms_own_tests_expect(dry, config):
    result = passed(dry(config, TP2 | {"max-model-len": 1024}, profile="dry-compile"))
    assert "The first 2 of" in " ".join(result["deviations"])
    assert result["metrics"]["fusions"][ALL_REDUCE] == 2 * 2 + 1


@extended
def test_a_sweep_reports_a_lost_fusion(scenario, tmp_path, ray_address):
    (tmp_path / "llama.yaml").write_text(dump_yaml(scenario(configs.LLAMA_8B, TP2)))
    words = ["sweep", tmp_path / "llama.yaml", "--profile", "dry-compile", "--json"]
    words += ["--results", tmp_path / "results", "--address", ray_address]
    assert vrepro(*words).returncode == 0
    [first] = (tmp_path / "results").glob("*/result.json")
    assert json.loads(first.read_text())["metrics"]["fusions"][ALL_REDUCE] == 2 * 2 + 1
    done = vrepro(*words, "--patch", ROOT / "tests/e2e/lost-fusion-mutation.patch")
    assert done.returncode == 1 and f"fusions.{ALL_REDUCE}" in done.stdout


@extended
def test_a_fusion_whose_pattern_holds_reshapes_matches(dry):
    passes = {"use_inductor_graph_partition": True, "pass_config": {"fuse_qk_norm_rope_kvcache": True}}
    flags = {"max-model-len": 1024, "attention-backend": "ROCM_AITER_FA", "compilation-config": passes}
    env, expect = (
        {"VLLM_ROCM_USE_AITER": 1, "VLLM_USE_LAYERNAME": 0},
        {"QkNormRopeKvCacheFusionPass": {"min": 2}},
    )
    passed(dry(configs.QWEN3_30B, flags, profile="dry-compile", env=env, expect={"fusions": expect}))
