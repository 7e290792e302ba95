"""Sampling on vLLM 0.36.0, whose top-p kernel has programs that wait for each other at grid barriers."""

import pytest

from tests.e2e import dry_configs
from tests.support.command import ROOT

pytestmark = pytest.mark.slow
SPINS = """
import torch, triton, triton.language as tl

@triton.jit
def wait(flag):
    while tl.atomic_add(flag, 0) == 0:
        pass

wait[(3,)](torch.zeros(1, dtype=torch.int32))
"""


def scenario(**bodies):
    traffic = {"count": 2, "concurrency": 2, "output_tokens": 4, "seed": 1}
    return {
        "name": "sampling",
        "model": "mini/llama",
        "build": "0.36.0",
        "describe": "MI355X",
        "flags": {"max-model-len": 256},
        "steps": [{"name": name, "requests": traffic | {"body": body}} for name, body in bodies.items()],
    }


def test_requests_with_top_p_finish_and_the_smallest_nucleus_is_the_best_token(run):
    hot = {"temperature": 2, "seed": 5}
    done = run(scenario(greedy={"temperature": 0}, narrow=hot | {"top_p": 1e-4}, wide=hot | {"top_p": 0.95}))
    assert done.failure is None
    replies = sorted(done.records("requests.jsonl"), key=lambda reply: reply["index"])
    greedy, narrow, wide = (
        [reply["token_ids"] for reply in replies if reply["step"] == step]
        for step in ("greedy", "narrow", "wide")
    )
    assert [len(tokens) for tokens in wide] == [4, 4]
    assert narrow == greedy != wide


@pytest.mark.extended
def test_they_finish_in_a_dry_run(run, tmp_path):
    model = dry_configs.write(tmp_path / "model", dry_configs.shallow(dry_configs.LLAMA_8B))
    done = run(scenario(wide={"temperature": 1, "top_p": 0.9}) | {"model": model}, "--profile", "dry")
    assert done.failure is None
    assert [reply["output_tokens"] for reply in done.records("requests.jsonl")] == [4, 4]


def test_a_script_that_spins_is_untestable_after_half_its_stall_limit(run, tmp_path):
    (tmp_path / "spin.py").write_text(SPINS)
    done = run(
        {"name": "spin", "describe": "MI355X", "timeouts": {"stall": 2}, "steps": [{"script": "spin.py"}]}
    )
    assert done.result["verdict"] == "untestable"
    assert "wait did not end within 1 s" in done.failure["title"]


@pytest.mark.extended
def test_a_barrier_that_never_opens_is_untestable_within_the_stall_limit(run):
    keys = scenario(wide={"temperature": 1, "top_p": 0.9}) | {"timeouts": {"stall": 30}}
    done = run(keys, "--patch", ROOT / "tests/e2e/closed-barrier-mutation.patch")
    assert done.result["verdict"] == "untestable"
    assert "topk_topp_triton._filter_kernel did not end within 15 s" in done.failure["title"]
