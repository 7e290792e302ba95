"""`matrix` and `minimize` on real vLLM."""

import json

import pytest

from tests.support.command import ROOT, vrepro
from vrepro.scenario import parse_scenario

pytestmark = pytest.mark.slow


@pytest.fixture
def command(ray_address, tmp_path):
    return lambda *words: vrepro(*words, "--address", ray_address, "--results", tmp_path / "results")


@pytest.mark.parametrize(
    ("backends", "builds"),
    [("upstream", "0.30.0"), pytest.param("bundled,upstream", "0.30.0,0.31.0", marks=pytest.mark.extended)],
)
def test_only_upstream_0_30_fails_and_a_mistyped_variable_is_flagged(command, backends, builds):
    vary = [f"--vary=backend={backends}", f"--vary=build={builds}", "--vary=env.VLLM_ROCM_USE_ATIER=1"]
    # Once 0.30.0 has booted, the memory check finds its other bug, which is not this test's subject.
    done = command("matrix", "glm-boot", "--profile=mini", "--set=memory_check=false", *vary, "--json")
    table = json.loads(done.stdout)
    assert done.returncode == 1 and all(cell["tested"] for cell in table["cells"])
    assert [list(cell["values"].values())[:2] for cell in table["cells"] if cell["failed"]] == [
        ["upstream", "0.30.0"]
    ]
    [warning] = table["warnings"]
    assert "VLLM_ROCM_USE_ATIER had no effect" in warning and "did you mean VLLM_ROCM_USE_AITER?" in warning


def test_a_bench_step_and_a_flag_that_vllm_overrides(run):
    overridden = ["--set=flags.enforce-eager=true", "--set=flags.compilation-config.cudagraph_mode=FULL"]
    done = run("attention-backend-throughput", "--profile=mini", *overridden)
    figures = done.result["steps"][0]["metrics"]
    assert done.failure is None and done.result["metrics"]["throughput"] > figures["output_throughput"] > 0
    assert len(figures["rounds"]["per_token_ms"]) == 3 and len(done.records("requests.jsonl")) == 16
    assert done.result["ignored"] == {"flags.compilation-config.cudagraph_mode": "vLLM overrode it with NONE"}


@pytest.mark.extended
def test_a_served_failure_is_cut_to_two_knobs_and_a_length(command, tmp_path):
    mutation = ROOT / "tests/e2e/long-prompt-mutation.patch"
    flags = {
        "max-model-len": 4096,
        "max-num-seqs": 8,
        "block-size": 32,
        "seed": 7,
        "enable-prefix-caching": False,
    }
    flags |= {"max-logprobs": 5, "disable-log-stats": True}
    env = {"VLLM_ROCM_USE_AITER": 0, "VLLM_LOG_STATS_INTERVAL": 5, "VLLM_ENGINE_ITERATION_TIMEOUT_S": 90}
    env |= {"VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": 0, "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": 9}
    scenario = {"name": "big", "model": "mini/llama", "describe": "MI355X", "flags": flags, "env": env}
    (tmp_path / "big.yaml").write_text(
        json.dumps(scenario | {"steps": [{"requests": {"prompt_tokens": 2000}}]})
    )
    done = command("minimize", tmp_path / "big.yaml", "--patch", mutation)
    print(done.stderr)
    left = parse_scenario(done.stdout).resolve()
    assert (done.returncode, left.flags, list(left.env)) == (
        0,
        {"block-size": 32},
        ["VLLM_LOG_STATS_INTERVAL"],
    )
    assert 700 < left.steps[0].requests.prompt_tokens.max <= 770
