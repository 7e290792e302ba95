"""The serialized rerun, through real Ray. The GPU, torch and the fault are stand-ins."""

import json
import os

import pytest

from tests.support.command import ROOT, vrepro
from tests.support.repositories import commit
from vrepro.builds.cache import Cache
from vrepro.builds.environments import pinned_python
from vrepro.gpus import local_gpus

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(local_gpus().count), reason="declares its own GPU")]

NVIDIA_SMI = '#!/bin/sh\ncase "$1" in *name) echo Stand-in;; *) echo 0, 80000;; esac\n'
# Enough for the test that a GPU gets after a fault.
TORCH = """\
from unittest.mock import Mock
cuda = Mock(**{"device_count.return_value": 1})
ones = Mock(**{"return_value.sum.return_value.item.return_value": 1024})
"""


@pytest.fixture
def command(tmp_path):
    commit(tmp_path / "vllm", {"vllm/__init__.py": ""})
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/torch.py").write_text(TORCH)
    (tmp_path / "tools/nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "tools/nvidia-smi").chmod(0o755)
    # A cache of its own, since a fault leaves a mark on its GPU there.
    (tmp_path / "cache").mkdir()
    with Cache() as cache:
        (tmp_path / "cache/environments").symlink_to(pinned_python(cache).parents[2])
    scenario = {"name": "stray", "build": "./vllm", "needs": {"gpus": 1}}
    scenario["env"] = {"PYTHONPATH": str(tmp_path / "tools")}
    scenario["steps"] = [{"script": {"path": str(ROOT / "tests/support/faulting_launch.py")}}]
    (tmp_path / "stray.yaml").write_text(json.dumps(scenario))
    variables = {"PATH": f"{tmp_path}/tools:{os.environ['PATH']}", "VREPRO_CACHE": str(tmp_path / "cache")}

    def command(*words):
        done = vrepro(*words, "--json", cwd=tmp_path, **variables)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, json.loads(done.stdout), done.stderr

    return command


def test_one_rerun_names_the_kernel_and_stays_out_of_the_history(command, tmp_path):
    code, result, said = command("run", "stray.yaml", "--locate-fault", "--repeat=2")
    (first, second), location = result["runs"], result["fault_location"]
    assert (code, location["outcome"]) == (1, "reproduced"), said
    assert location["kernel"] == "vllm::reshape_and_cache_kernel" and location["kernel"] in said
    assert any(line.endswith("in write_cache") for line in location["stack"])
    assert first["failure"] == second["failure"] and second["fault_location"] is None
    assert f"`vrepro locate results/{second['id']}`" in said
    assert [path.parent.name for path in tmp_path.glob("results/*/*/result.json")] == [location["rerun"]]
    assert [entry["id"] for entry in command("history")[1]] == [first["id"], second["id"]]
    assert command("show", first["id"])[1] == first
    command("report")
    assert location["kernel"] in (tmp_path / f"results/report/runs/{first['id']}.html").read_text()


@pytest.mark.extended
def test_a_stored_fault_that_does_not_come_back_keeps_its_verdict(command):
    _, first, _ = command("run", "stray.yaml", "--set=steps.0.script.args=[race]")
    code, located, said = command("locate", "stray")
    assert (code, located["fault_location"]["outcome"]) == (1, "not_reproduced") and "a race" in said
    assert located | {"fault_location": None} == first
