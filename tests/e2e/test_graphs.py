"""vLLM's own warm-up, capture and replay, on a CPU."""

import pytest

from tests.support.command import ROOT

pytestmark = pytest.mark.slow

# Three requests decode under the graph for four, and the last prompt is short enough for a piecewise one.
STEPS = "steps=[{requests: {count: 3, concurrency: 3, prompt_tokens: 200}}, {requests: {prompt_tokens: 9}}]"
REGROWTH = ("--patch", ROOT / "scenarios/patches/workspace-regrowth.patch")


def tokens(done):
    assert done.exit_code == 0, done.failure
    return {(reply["step"], reply["index"]): reply["token_ids"] for reply in done.records("requests.jsonl")}


@pytest.mark.parametrize("backend", ["upstream", pytest.param("bundled", marks=pytest.mark.extended)])
def test_graphs_give_eager_modes_tokens(backend, run):
    scenario = ("glm-prefill-16k", "--profile=mini", "--backend", backend, "--set", STEPS)
    captured, eager = run(*scenario), run(*scenario, "--set=expect.graphs_captured=null")
    assert tokens(captured) == tokens(eager)
    assert captured.result["metrics"]["graphs_by_mode"].keys() == {"full", "piecewise"}
    assert not eager.result["metrics"]["graphs_captured"]


@pytest.mark.parametrize("backend", [pytest.param("upstream", marks=pytest.mark.extended), "bundled"])
def test_a_workspace_that_moves_after_capture_is_a_memory_fault(backend, run):
    steps = "steps=[{requests: {prompt_tokens: 2100, output_tokens: 2}}]"
    settings = ("--set", steps, "--set=flags.max-model-len=4096", "--set=flags.max-num-batched-tokens=1024")
    done = run("glm-prefill-16k", "--profile=mini", "--backend", backend, *settings, *REGROWTH)
    assert done.exit_code == 1 and done.failure["kind"] == "gpu_memory_fault", done.failure
    assert "freed after its capture" in done.failure["title"]
