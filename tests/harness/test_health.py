"""Node checks and container options, against files laid out as the amdgpu driver's are."""

import asyncio
import io
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.command import vrepro, wait_until
from tests.support.driver import make_driver
from vrepro import gpus
from vrepro.builds import Build, images
from vrepro.builds.aiter_jit import aiter_jit_folder
from vrepro.builds.build import Container
from vrepro.builds.cache import Cache
from vrepro.diagnose import make_cause
from vrepro.errors import UntestableError
from vrepro.importer import import_paste
from vrepro.node.health import before_run, checks
from vrepro.node.health.hardware import GpuAllocation
from vrepro.node.job.channel import Channel
from vrepro.node.server import container, knobs, stacks
from vrepro.node.server.launch import plan_launch
from vrepro.node.server.stalls import StallDetector
from vrepro.process.tree import ProcessTree
from vrepro.records import Failure
from vrepro.scenario import Scenario
from vrepro.syntax.flags import world_size

SCENARIO = Scenario(name="s", model="m", env={"HF_TOKEN": "opensesame1", "HIP_VISIBLE_DEVICES": "7"})
ALLOCATION = GpuAllocation(gpus.Gpus(2, "amd", "MI355X"), ("1", "2"))


@pytest.fixture(autouse=True)
def driver(tmp_path, monkeypatch):
    """A CPU and three GPUs, of which the last is half full."""
    for name, path in make_driver(tmp_path, used_gib=[0, 0, 144]).items():
        monkeypatch.setattr(gpus, name, path)
    monkeypatch.setenv("VREPRO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "models"))


@pytest.fixture
def launch(tmp_path):
    def launch(**build):
        (tmp_path / "scratch").mkdir()
        return plan_launch(
            SCENARIO,
            Build("b", "b", Path(sys.executable), tmp_path, **build),
            ALLOCATION,
            Cache(),
            tmp_path / "scratch",
        )

    return launch


def test_only_a_granted_gpu_that_is_too_full_is_an_error(tmp_path):
    assert checks.free_gpu_memory(gpus.gpu_memory("amd", ["0", "1"]), SCENARIO).level == "ok"
    busy = gpus.gpu_memory("amd", ["1", "2"])
    assert checks.free_gpu_memory(busy, SCENARIO).says == "GPU 2 has 144.0 GiB in use"
    assert (
        checks.free_gpu_memory(
            busy, SCENARIO.model_copy(update={"flags": {"gpu-memory-utilization": "0.3"}})
        ).level
        == "ok"
    )
    assert "--device /dev/kfd" in checks.device_files(["renderD128"], tmp_path / "no-dev").fix


def test_a_lock_is_stale_only_if_nobody_holds_it(tmp_path):
    (tmp_path / "jit/build").mkdir(parents=True)
    with (tmp_path / "jit/build/lock_module_moe").open("w"):
        assert checks.build_locks([tmp_path / "jit"]).level == "ok"
    assert "lock_module_moe" in checks.build_locks([tmp_path / "jit"]).says


def test_gpus_must_answer_after_a_fault(launch, monkeypatch):
    planned, channel = launch(), Channel(io.BytesIO())
    monkeypatch.setattr(before_run, "_ASK_EACH_GPU", "raise SystemExit('no device')")
    asyncio.run(before_run.check_launch(planned, ALLOCATION, channel))
    before_run.note_outcome(Failure.of(make_cause("gpu_hang", "a hang"), None), ALLOCATION)
    with pytest.raises(UntestableError, match=r"unfit.*no device"):
        asyncio.run(before_run.check_launch(planned, ALLOCATION, channel))
    monkeypatch.setattr(before_run, "_ASK_EACH_GPU", "")
    asyncio.run(before_run.check_launch(planned, ALLOCATION, channel))
    assert not list(before_run.doubted_gpus().iterdir())


def test_a_container_gets_only_the_granted_gpus_and_no_secret_on_its_command_line(launch, tmp_path):
    env = launch(container=Container("docker", "sha256:0")).env
    settings = json.loads(env["VREPRO_CONTAINER"])
    devices = [
        option.removeprefix("--device=") for option in settings["options"] if option.startswith("--device")
    ]
    assert (devices, env["HIP_VISIBLE_DEVICES"]) == (
        ["/dev/kfd", "/dev/dri/renderD136", "/dev/dri/renderD144"],
        "0,1",
    )
    assert f"--volume={tmp_path}/models:{tmp_path}/models:rw" in settings["options"]
    assert {"HF_TOKEN", "TRITON_CACHE_DIR"} <= set(settings["variables"]) and "PATH" not in settings[
        "variables"
    ]
    assert "opensesame" not in env["VREPRO_CONTAINER"]


@pytest.mark.parametrize("is_rootless_podman", [False, True])
def test_rootless_podman_gets_no_numeric_groups(is_rootless_podman, tmp_path):
    engine = Container("podman", "sha256:0", is_rootless_podman)
    options = images._options(is_rootless_podman=is_rootless_podman)
    options += container._gpu_options(engine, ALLOCATION, tmp_path / "dev")
    groups = [option.partition("=")[2] for option in options if option.startswith("--group-add")]
    assert groups == ["keep-groups" if is_rootless_podman else str(os.getegid())]
    assert "--pids-limit=-1" in options


def test_a_short_image_name_gets_dockers_registry():
    assert images.with_registry("vllm/vllm-openai-rocm:v1") == "docker.io/vllm/vllm-openai-rocm:v1"
    assert images.with_registry("ubuntu:24.04") == "docker.io/ubuntu:24.04"
    for name in ("localhost/a", "registry:5000/a", "quay.io/a/b"):
        assert images.with_registry(name) == name


def test_builds_with_one_aiter_share_its_kernels_and_see_the_prebuilt_ones(tmp_path):
    (module := tmp_path / "module_moe.so").write_text("prebuilt")
    first = Build("a", "a", Path(sys.executable), tmp_path, aiter_version="1", prebuilt_aiter=(module,))
    folder = aiter_jit_folder(first, ALLOCATION.gpus, Cache())
    assert (folder / module.name).read_text() == "prebuilt"
    assert aiter_jit_folder(replace(first, id="b"), ALLOCATION.gpus, Cache()) == folder
    assert aiter_jit_folder(replace(first, aiter_version="2"), ALLOCATION.gpus, Cache()) != folder


def test_doctor_names_a_fix_for_each_problem(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "s.yaml").write_text("{name: s, model: /no/such/model}")
    done = vrepro("doctor", tmp_path / "s.yaml", "--json", VREPRO_CACHE=str(tmp_path / "file/cache"))
    problems = [one for one in json.loads(done.stdout)["nodes"][0]["findings"] if one["level"] != "ok"]
    assert done.returncode == 1 and all(one["fix"] for one in problems)
    assert {"cache", "model"} <= {one["check"] for one in problems if one["level"] == "error"}


def test_a_killed_tree_leaves_no_shared_memory_but_that_of_others(tmp_path):
    ours, theirs = (Path(f"/dev/shm/{tmp_path.name}-{id(tmp_path)}-{name}") for name in ("ours", "theirs"))
    code = f"import time; file = open({str(ours)!r}, 'w'); print(flush=True); time.sleep(60)"
    said = []
    with ProcessTree([sys.executable, "-c", code], said.append):
        theirs.touch()
        wait_until(lambda: said, 30)
    assert not ours.exists()
    theirs.unlink()


def test_knobs_without_effect(tmp_path):
    (tmp_path / "envs.py").write_text('"VLLM_ROCM_USE_AITER": 0')
    unknown = dict(knobs.unknown_variables(["VLLM_ROCM_USE_AITER", "VLLM_ROCM_USE_ATIER", "OTHER"], tmp_path))
    assert (
        list(unknown) == ["env.VLLM_ROCM_USE_ATIER"]
        and "mean VLLM_ROCM_USE_AITER?" in unknown["env.VLLM_ROCM_USE_ATIER"]
    )
    said = "with config: max_seq_len=8192, seed=0, enable_prefix_caching=False, "
    said += "c={'cudagraph_mode': <Mode.FULL: 2>}"
    flags = {
        "max-model-len": "8K",
        "seed": 0,
        "enable-prefix-caching": True,
        "compilation-config": {"cudagraph_mode": "full"},
    }
    assert list(dict(knobs.overridden_flags(flags, knobs.settings_in(said)))) == [
        "flags.enable-prefix-caching"
    ]
    later = dict(
        knobs.overridden_flags(flags, knobs.settings_in(said + "\nsetting cudagraph_mode=PIECEWISE"))
    )
    assert later["flags.compilation-config.cudagraph_mode"] == "vLLM overrode it with PIECEWISE"


def test_with_no_share_given_a_gpu_must_be_empty():
    held = {"0": gpus.GpuMemory(used_mib=20 << 10, total_mib=288 << 10)}
    assert checks.free_gpu_memory(held, SCENARIO).level == "error"
    with_share = SCENARIO.model_copy(update={"flags": {"gpu-memory-utilization": 0.9}})
    assert checks.free_gpu_memory(held, with_share).level == "ok"
    assert checks.free_gpu_memory({"0": gpus.GpuMemory(285, 288 << 10)}, SCENARIO).level == "ok"


@pytest.mark.parametrize(
    ("scope", "capabilities", "level"), [(0, 0, "ok"), (1, 0, "warning"), (1, 1 << 19, "ok")]
)
def test_a_run_says_when_py_spy_may_not_attach(scope, capabilities, level, launch, tmp_path, monkeypatch):
    for name, text in {"_PTRACE_SCOPE": str(scope), "_STATUS": f"CapEff:\t{capabilities:016x}"}.items():
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(stacks, name, tmp_path / name)
    assert checks.stacks().level == level
    warnings = asyncio.run(before_run.check_launch(launch(), ALLOCATION, Channel(io.BytesIO())))
    assert any("ptrace_scope" in warning for warning in warnings) == (level == "warning")


def test_import_and_the_checks_count_the_same_ranks():
    imported = import_paste(b"vllm serve a/b -tp 2 -pcp 2").scenario
    assert imported["needs"]["gpus"] == world_size(imported["flags"]) == 4


def test_flydsl_compiles_outside_aiters_package_and_keeps_its_prebuilt_kernels(launch, tmp_path):
    (prebuilt := tmp_path / "aiter/jit/flydsl_cache").mkdir(parents=True)
    (prebuilt / "kernel").write_text("built")
    folder = Path(launch(native="a wheel", prebuilt_flydsl=prebuilt).env["FLYDSL_RUNTIME_CACHE_DIR"])
    assert folder.is_relative_to(tmp_path / "cache") and (folder / "kernel").read_text() == "built"


def test_a_rank_inside_flydsls_compiler_is_at_work():
    frame = stacks.StackFrame(function="run", file="/site-packages/flydsl/compiler/jit_function.py", line=1)
    detector, stack = StallDetector(1), stacks.Stack(pid=1, frames=(frame,), text="")
    assert detector._moves(stack) and detector._moves(stack)
