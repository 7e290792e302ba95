"""Whole probes on the pinned release, each in a process of its own."""

import re
from pathlib import Path

import pytest

from tests.backends.paths import ROOT
from vrepro_backends.emulation.config import Config

PROBES = ROOT / "scenarios" / "probes"

pytestmark = pytest.mark.slow


def worked_example():
    return re.search(r"```python\n(.*?)```", (ROOT / "docs" / "probes.md").read_text(), re.DOTALL)[1]


def test_the_worked_example_passes(run_script):
    code, lines = run_script(worked_example(), VLLM_ROCM_USE_AITER="1")
    assert code == 0, "\n".join(lines)
    assert "biased_grouped_topk" in lines[-1]


@pytest.mark.extended
def test_the_worked_example_fails_when_aiter_does_not_route(run_script):
    code, lines = run_script(worked_example(), backend="bundled", VLLM_ROCM_USE_AITER="1")
    assert (code, lines[-1]) == (1, "AssertionError: AITER is on, but did not route the tokens")


@pytest.mark.extended
@pytest.mark.parametrize("backend", ["upstream", "bundled"])
@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("block_size_validation", "Refused, as it should be"),
        ("device_placement", "functions kept to cpu"),
        ("indexer_kv_size", "decode logits need 64 MiB"),
        ("kpool_workspace", "holds a decode step of 6144 tokens"),
        ("mxfp4_indexer_workspace", "decode logits need 64 MiB"),
        ("shared_expert_routing", "Experts of each token"),
    ],
)
def test_a_shipped_probe_passes(run_script, name, says, backend):
    code, lines = run_script(PROBES / f"{name}.py", backend=backend)
    assert code == 0, "\n".join(lines)
    assert says in lines[-1]


@pytest.mark.extended
def test_the_moe_metadata_is_still_made_on_cuda(run_script):
    code, lines = run_script(PROBES / "moe_metadata_device.py")
    assert code == 1
    assert "init_aiter_topK_meta_data makes a tensor on cuda" in lines[-1]


@pytest.mark.extended
def test_a_forward_pass_costs_the_kv_cache_what_it_reserves(run_script):
    code, lines = run_script(
        "import torch\n"
        "from vrepro_backends import probe\n"
        "from vllm.v1.worker.workspace import current_workspace_manager as workspace\n"
        "reserve = lambda: workspace().get_simultaneous(((7, 1 << 30), torch.uint8))\n"
        "print(probe.kv_cache_cost(probe.config(), reserve) / (1 << 30))"
    )
    assert (code, lines[-1]) == (0, "7.0")


@pytest.mark.extended
@pytest.mark.parametrize("gpu", ["MI300X", "MI350X"])
def test_a_plain_script_sees_the_described_gpu(run_script, gpu):
    code, lines = run_script(Path(__file__).with_name("plain_script.py"), "--child", **Config(gpu).as_env())
    assert code == 0, "\n".join(lines)
