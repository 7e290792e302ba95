"""The shipped scenarios and the reported bugs, on real vLLM with a described GPU."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.command import ROOT, users_env
from vrepro.process.ports import free_ports
from vrepro.process.tree import ProcessTree

pytestmark = pytest.mark.slow
extended = pytest.mark.extended
BACKENDS = ["bundled", pytest.param("upstream", marks=extended)]
MINI = ("--profile", "mini")


@pytest.mark.parametrize("backend", BACKENDS)
def test_glm_boots_and_the_result_is_whole(run, backend):
    done = run("glm-boot", "--backend", backend, embedded=True)
    result = done.result
    assert (done.exit_code, done.failure, result["profile"]) == (0, None, "mini")
    assert (result["hardware"]["gpu"], result["hardware"]["described"]) == ("described", "MI355X")
    assert all(result["build"][name] for name in ("version", "commit", "torch"))
    assert all(result["metrics"][name] > 0 for name in ("kv_cache_gib", "kv_cache_tokens", "boot_seconds"))
    assert result["metrics"]["memory_faults"] == 0
    assert any("blocks were in use" in note for note in result["hardware"]["unchecked"])
    assert result["backends"]["attention"]
    assert result["ops"]["sparse_mla"][0].startswith("bundled/") == (backend == "bundled")
    assert len(done.records("requests.jsonl")[0]["token_ids"]) == 8
    replaced = {"ROCM_AITER_MLA_SPARSE", "SparseAttnIndexerKpool"} if backend == "bundled" else set()
    assert replaced <= set(result["replaced"]) and bool(replaced) == bool(result["replaced"])
    assert any("ROCM_AITER_MLA_SPARSE" in note for note in result["hardware"]["unchecked"]) == bool(replaced)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_long_prompt_is_chunked_and_then_cached(run, backend):
    done = run("glm-prefill-16k", *MINI, "--backend", backend)
    assert done.failure is None
    cold, _, cached = (step["metrics"] for step in done.result["steps"])
    assert (cold["chunks"][0], sum(cold["chunks"])) == (16384, 20000)
    assert cached["cached_tokens"] > 30000
    metrics = done.result["metrics"]
    assert metrics["graphs_by_mode"].keys() == {"full", "piecewise"} and metrics["late_compiles"] is None


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_miniature_solves_its_word_problems(run, backend):
    done = run("deepseek-gsm8k", *MINI, "--backend", backend)
    assert done.failure is None
    step = done.result["steps"][0]["metrics"]
    assert step["scores"].keys() == {"strict-match", "flexible-extract"}
    assert min(score["accuracy"] for score in step["scores"].values()) >= 0.9
    assert "not GSM8K" in done.result["metrics"]["accuracy_label"]
    assert len(done.records("questions.jsonl")) == step["questions"] == 100
    assert done.result["ops"]["shared_expert"][0].endswith("/fused")


@extended
def test_the_miniature_still_solves_them_in_fp8_and_with_speculative_tokens(run):
    settings = [
        "flags.quantization=fp8_per_block",
        "flags.quantization-config={ignore: ['re:.*q_b_proj']}",  # narrower than a block
        "flags.speculative-config={method: ngram, num_speculative_tokens: 2}",
        *(f"env.VLLM_ROCM_USE_AITER_{part}=0" for part in ("MOE", "LINEAR", "FUSION_SHARED_EXPERTS")),
        "expect.ops.shared_expert=vllm/separate",
        "steps.0.eval.limit=10",
        "env.VLLM_LOG_STATS_INTERVAL=0.2",  # The requests may be over within the usual ten seconds.
    ]
    done = run("deepseek-gsm8k", *MINI, *(f"--set={setting}" for setting in settings))
    assert (done.failure, done.result["ops"]["mla"]) == (None, ["bundled/torch"])
    log = (done.folder / "server.log").read_text()
    assert "TritonExperts [w=float8" in log and "TritonFp8BlockLinearKernel" in log
    assert re.search(r"Accepted: [1-9]\d* tokens", log)


@extended
def test_accuracy_collapses_without_the_shared_expert(run):
    mutation = ("--patch", ROOT / "scenarios/patches/shared-expert-dispatch.patch")
    done = run("deepseek-gsm8k", *MINI, "--backend", "upstream", *mutation, "--set", "steps.0.eval.limit=20")
    assert (done.exit_code, done.failure["kind"]) == (1, "expectation")
    assert done.result["metrics"]["accuracy"] < 0.2


@pytest.mark.parametrize(
    "scenario",
    [
        "glm-boot",
        *(
            pytest.param(name, marks=extended)
            for name in (
                "glm-prefill-16k",
                "indexer-kv-size",
                "device-placement",
                "block-size-validation",
                "shared-expert-routing",
            )
        ),
    ],
)
def test_a_reported_bug_shows_on_its_release_and_not_after_the_fix(scenario, tmp_path):
    command = [sys.executable, "-P", ROOT / "benchmarks/history.py", scenario, "--results", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env=users_env())
    assert done.returncode == 0, done.stdout + done.stderr


@extended
def test_the_sparse_indexer_runs_on_the_release_after_the_pinned_one(run):
    done = run("glm-boot", *MINI, "--backend", "upstream", "--build", "0.36.0")
    assert (done.failure, done.result["ops"]["indexer"]) == (None, ["aiter-stand-in"])


@extended
@pytest.mark.parametrize(
    "scenario", ["indexer-kv-size", "device-placement", "block-size-validation", "shared-expert-routing"]
)
def test_the_bundled_backend_has_none_of_the_reported_bugs(run, scenario):
    done = run(scenario, *MINI)
    assert (done.failure, done.result["backend"]) == (None, "bundled")


@extended
def test_gsm8k_answers_are_those_of_lm_eval_run_by_hand(run, tmp_path):
    from lm_eval import __path__ as lm_eval_path

    data, model = tmp_path / "data", "HuggingFaceTB/SmolLM2-135M-Instruct"
    subprocess.run([sys.executable, ROOT / "scenarios/word_problems/generate.py", data], check=True)
    # One question at a time, since batching changes the rounding.
    step = {"task": "gsm8k", "fewshot": 5, "limit": 10, "concurrency": 1, "data": str(data)}
    done = run(
        {
            "name": "smol",
            "model": model,
            "describe": "MI355X",
            "backend": "bundled",
            "steps": [{"eval": step}],
        }
    )
    assert done.failure is None

    files = {split: str(data / f"{split}.jsonl") for split in ("train", "test")}
    task = {"include": f"{lm_eval_path[0]}/tasks/gsm8k/gsm8k.yaml", "task": "local", "dataset_path": "json"}
    task |= {"dataset_name": None, "dataset_kwargs": {"data_files": files}}
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    [port] = free_ports(1)
    python = [sys.executable, "-m", "vrepro.cli", "python", "--describe", "MI355X", "--backend", "bundled"]
    serve = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    log = bytearray()
    with ProcessTree([*python, *serve], log.extend, env=users_env()) as server:
        while b"Application startup complete" not in log:
            assert server.wait(0.5) is None, log.decode()
        model_args = f"model={model},base_url=http://127.0.0.1:{port}/v1/completions,tokenizer_backend=none,timeout=3000"
        command = [
            sys.executable,
            "-m",
            "lm_eval",
            "--model",
            "local-completions",
            "--model_args",
            model_args,
        ]
        command += ["--tasks", tmp_path / "local.yaml", "--num_fewshot", "5", "--limit", "10"]
        env = users_env(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(tmp_path / "cache"))
        subprocess.run([*command, "--log_samples", "--output_path", tmp_path / "out"], check=True, env=env)
    samples = map(json.loads, next(tmp_path.rglob("samples_*.jsonl")).read_bytes().splitlines())
    by_hand = {sample["doc_id"]: sample["resps"][0][0] for sample in samples}
    assert len(by_hand) == 10 and len(set(by_hand.values())) >= 5  # to some, this model replies nothing
    assert {question["index"]: question["reply"] for question in done.records("questions.jsonl")} == by_hand


@pytest.mark.extended
@pytest.mark.parametrize(("model", "op"), [("mini/llama", "dense_attention"), ("mini/deepseek", "mla")])
def test_the_bundled_backend_agrees_with_transformers_under_torch_compile(run, model, op):
    scenario = {
        "name": "compiled",
        "model": model,
        "describe": "MI355X",
        "backend": "bundled",
        "env": {"VREPRO_TORCH_COMPILE": 1, "VLLM_ROCM_USE_AITER": 1},
        "flags": {"max-model-len": 1024, "max-num-batched-tokens": 256, "max-num-seqs": 4},
        "steps": [{"logprobs": {"reference": "transformers"}}],
    }
    done = run(scenario)
    assert done.failure is None and done.result["ops"][op] == ["bundled/torch"]
    assert re.search(r"torch\.compile .*took", (done.folder / "server.log").read_text())
