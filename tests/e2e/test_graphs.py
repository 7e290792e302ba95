"""vLLM's own warm-up, capture and replay, on a CPU."""

import json

import pytest

from tests.e2e import dry_configs
from tests.support.command import ROOT

pytestmark = pytest.mark.slow

# Alone, a request has the shapes of eager mode, and this prompt is short enough for a piecewise graph.
ALONE = "{name: alone, requests: {prompt_tokens: 16}}"
# Three decode under the graph for four. Their rounding depends on how they happen to be batched.
PADDED = "{name: padded, requests: {count: 3, concurrency: 3, prompt_tokens: 40, body: {logprobs: 1}}}"
EAGER = ("--set=flags.compilation-config.cudagraph_mode=NONE", "--set=expect.graphs_captured=null")
MUTATIONS = ROOT / "tests/e2e/graph_mutations"
ENDINGS = json.loads((MUTATIONS / "endings.json").read_text())  # as on an NVIDIA GPU
REGROWTH = ("--patch", ROOT / "scenarios/patches/workspace-regrowth.patch")


def replies(done):
    assert done.exit_code == 0, done.failure
    return sorted(done.records("requests.jsonl"), key=lambda reply: (reply["step"], reply["index"]))


def largest_difference(one, other):
    """In logprobs, up to the near-tie at which the two replies part, if they do."""
    pairs = enumerate(zip(one["token_ids"], other["token_ids"], strict=True))
    end = next((place + 1 for place, (ours, theirs) in pairs if ours != theirs), None)
    return max(abs(a - b) for a, b in zip(one["logprobs"][:end], other["logprobs"][:end], strict=True))


@pytest.mark.parametrize("backend", ["upstream", pytest.param("bundled", marks=pytest.mark.extended)])
def test_graphs_give_eager_modes_tokens(backend, run):
    scenario = (
        "glm-prefill-16k",
        "--profile=mini",
        "--backend",
        backend,
        "--set",
        f"steps=[{ALONE}, {PADDED}]",
    )
    captured, eager = run(*scenario), run(*scenario, *EAGER)
    (alone, *padded), (alone_eagerly, *padded_eagerly) = replies(captured), replies(eager)
    assert alone["token_ids"] == alone_eagerly["token_ids"]
    assert max(map(largest_difference, padded, padded_eagerly)) < 0.1
    assert captured.result["metrics"]["graphs_by_mode"].keys() == {"full", "piecewise"}
    assert not eager.result["metrics"]["graphs_captured"]


@pytest.mark.parametrize("backend", [pytest.param("upstream", marks=pytest.mark.extended), "bundled"])
def test_a_workspace_that_moves_after_capture_is_a_memory_fault(backend, run):
    steps = "steps=[{requests: {prompt_tokens: 2100, output_tokens: 2}}]"
    settings = ("--set", steps, "--set=flags.max-model-len=4096", "--set=flags.max-num-batched-tokens=1024")
    done = run("glm-prefill-16k", "--profile=mini", "--backend", backend, *settings, *REGROWTH)
    assert done.exit_code == 1 and done.failure["kind"] == "gpu_memory_fault", done.failure
    assert "freed after its capture" in done.failure["title"]


@pytest.mark.extended
@pytest.mark.parametrize("name", ENDINGS)
def test_a_mutation_of_graph_code_ends_as_on_a_gpu(name, run):
    done = run(
        "deepseek-gsm8k", "--profile=mini", "--backend=upstream", "--patch", MUTATIONS / f"{name}.patch"
    )
    assert (done.exit_code, done.failure["kind"]) == (1, ENDINGS[name])


def test_a_dry_run_refuses_a_read_in_a_capture(run, tmp_path):
    model = dry_configs.write(tmp_path / "model", dry_configs.shallow(dry_configs.LLAMA_8B, 1))
    done = run({"name": "read", "model": model}, "--profile=dry", "--patch", MUTATIONS / "host-read.patch")
    assert done.exit_code == 1 and "not permitted when stream is capturing" in done.failure["title"]
