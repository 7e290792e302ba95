"""The memory check in whole runs, on real vLLM."""

import json

import pytest

from tests.support.command import ROOT, vrepro

pytestmark = pytest.mark.slow
extended = pytest.mark.extended
BAD_BUILD = ("--build", "0.30.0", "--patch", ROOT / "scenarios/patches/declare-topk-hook.patch")
SWALLOWS_ITS_FAULT = """
import contextlib, torch, triton, triton.language as tl

@triton.jit
def peek(table, out):
    tl.store(out, tl.load(table + 4))

with contextlib.suppress(Exception):
    peek[(1,)](torch.zeros(4), torch.zeros(1))
"""


def test_the_16k_chunk_fault_is_found_on_its_release(run):
    done = run("glm-prefill-16k", "--profile", "mini", "--backend", "upstream", *BAD_BUILD)
    failure = done.failure
    assert (done.exit_code, failure["kind"], failure["step"]) == (1, "gpu_memory_fault", "prefill-cold")
    assert failure["title"] == "Out-of-bounds load in _compute_slot_mappings_kernel"
    assert "(16, 32) int32" in failure["excerpt"] and "block_table_ptr + req_state_idx" in failure["excerpt"]
    assert done.result["metrics"]["memory_faults_by_rank"] == {"0": 1}
    explained = json.loads(vrepro("explain", done.folder / "server.log", "--json").stdout)
    assert (explained["signature"], explained["memory_faults"]) == (failure["signature"], 1)


@pytest.mark.parametrize("is_on", [True, pytest.param(False, marks=extended)])
def test_a_script_fails_even_if_it_swallows_the_error(run, tmp_path, is_on):
    (tmp_path / "peek.py").write_text(SWALLOWS_ITS_FAULT)
    keys = {"describe": "MI355X", "backend": "bundled", "memory_check": is_on}
    done = run({"name": "peek", "steps": [{"name": "peek", "script": "peek.py"}]} | keys)
    notes = " ".join(done.result["hardware"]["unchecked"])
    assert "Nothing of the bundled backend ran" in notes
    assert ("The memory check was off" in notes) != is_on
    if is_on:
        assert (done.failure["title"], done.failure["step"]) == ("Out-of-bounds load in peek", "peek")
    assert (done.exit_code, done.result["metrics"]["memory_faults"]) == ((1, 1) if is_on else (0, None))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=extended)])
def test_a_decode_step_that_overwrites_the_prompt_is_found(run, ranks):
    scenario = {
        "name": "overwrite",
        "model": "mini/llama",
        "describe": "MI355X",
        "flags": {"block-size": 16, "max-model-len": 256, "tensor-parallel-size": ranks},
        "steps": [{"requests": {"prompt_tokens": 60, "output_tokens": 8}}],
    }
    done = run(scenario, "--patch", ROOT / "tests/e2e/slot-wrap-mutation.patch")
    assert (done.failure["kind"], done.failure["ranks"]) == ("gpu_memory_fault", list(range(ranks)))
    assert done.failure["title"].startswith("Two live tokens are written to one cache slot")
    assert "position 64" in done.failure["excerpt"] and "position 0" in done.failure["excerpt"]
