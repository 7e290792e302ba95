"""`vrepro doctor --full`, and its checks themselves on a CPU."""

import json
import shutil

import pytest

from tests.support.command import ROOT, vrepro
from tests.support.repositories import commit
from vrepro.builds import PINNED_RELEASE
from vrepro.builds.cache import Cache
from vrepro.builds.releases import release_tree
from vrepro.builds.sources import release_sources

pytestmark = pytest.mark.slow

CHECKS = ROOT / "scenarios/doctor/gpu_checks.py"
RUN_CHECKS = """\
import runpy, sys
from vrepro_backends.ops.triton import routing
checks = runpy.run_path(sys.argv[1])
for name in ("sums", "kernels"):
    print(checks[f"check_{name}"]())
right = routing.grouped_topk
routing.grouped_topk = lambda logits, *rest, **more: right(logits.roll(1, 1), *rest, **more)
checks["check_kernels"]()
"""


def doctor(tmp_path, *arguments, **variables):
    done = vrepro("doctor", "--full", *arguments, cwd=tmp_path, **variables)
    text = (tmp_path / "vrepro-doctor.json").read_text()
    stages = json.loads(text)["nodes"][0]["stages"]
    return done, text, {stage["finding"]["check"]: stage["finding"] for stage in stages}


def test_a_torch_that_does_not_load_ends_the_stages_and_no_secret_is_written(tmp_path, ray_address):
    commit(tmp_path / "vllm", {"vllm/__init__.py": ""})
    (tmp_path / "torch.py").write_text(
        "import os\nprint('with', os.environ['MY_TOKEN'])\n"
        "raise ImportError('libmpi_cxx.so.40: cannot open shared object file')"
    )
    settings = [f"--set=env.PYTHONPATH={tmp_path}", "--set=env.MY_TOKEN=opensesame1"]
    done, text, stages = doctor(tmp_path, "--build=./vllm", "--address", ray_address, *settings)
    assert done.returncode == 1 and "libmpi_cxx" in stages.pop("torch")["says"]
    assert {stage["says"] for stage in stages.values()} == {"torch failed"} and len(stages) == 5
    assert "with [redacted]" in text and "opensesame" not in text + done.stdout + done.stderr


@pytest.mark.extended
def test_without_a_gpu_what_applies_is_run(tmp_path):
    done, _, stages = doctor(tmp_path, "--build=0.36.0")
    assert done.returncode == 0, done.stdout
    assert [name for name, stage in stages.items() if stage["level"] == "ok"] == ["torch", "miniature"]


@pytest.mark.extended
def test_the_checks_pass_on_a_cpu_and_notice_a_wrong_kernel():
    done = vrepro("python", "--build=0.36.0", "--describe=MI355X", "-c", RUN_CHECKS, CHECKS)
    assert "are right" in done.stdout and "routing, attention in Triton" in done.stdout, done.stderr
    assert "not as the torch reference: Triton's routing" in done.stderr
    assert "right on 2 of 2 ranks" in vrepro("python", "--build=0.36.0", CHECKS, "collective").stdout


def test_a_scan_lists_what_a_change_of_the_build_needs_of_the_emulation(tmp_path):
    with Cache() as cache:
        package = release_tree(PINNED_RELEASE, cache) / "vllm"
        shutil.copytree(package, tmp_path / "vllm", ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("requirements", "docker", "csrc"):
            shutil.copytree(release_sources(PINNED_RELEASE, cache) / name, tmp_path / name)
    registry = tmp_path / "vllm/model_executor/models/registry.py"
    registry.write_text(registry.read_text().replace("_run_in_subprocess", "_run_apart"))
    (tmp_path / "vllm/new.py").write_text("from aiter.ops.new import new_kernel\ntorch.ops._C.new_op(x)\n")
    (tmp_path / "csrc/new_torch_bindings.cpp").write_text('ops.def("new_op(Tensor x) -> Tensor");')
    before, after = (vrepro("doctor", "--json", "--build", build) for build in (PINNED_RELEASE, tmp_path))
    old, new = (json.loads(done.stdout)["build"] for done in (before, after))
    assert not old["broken_patches"] and "lmcache" in old["packages"] and after.returncode == 1
    assert {kind: set(names) - set(old[kind]) for kind, names in new.items() if names != old[kind]} == {
        "broken_patches": {"vllm.model_executor.models.registry._run_in_subprocess"},
        "aiter_without_rows": {"aiter.ops.new.new_kernel"},
        "ops_without_shapes": {"_C.new_op"},
    }
