"""What the `full` profiles would start on an 8-GPU node, and that the pinned vLLM's own parser takes it."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.command import vrepro
from vrepro.builds import PINNED_RELEASE, Build, prepare_build
from vrepro.builds.cache import Cache
from vrepro.gpus import Gpus
from vrepro.node.health import hardware
from vrepro.node.server import launch
from vrepro.node.server.server import serve_command
from vrepro.paths import shipped_models, shipped_paths
from vrepro.scenario import load_scenario
from vrepro.scenario.parts import has_parts
from vrepro.syntax.flags import ABBREVIATED, ALIASES, long_name

AITER = {"VLLM_ROCM_USE_AITER": "1"}
FUSION = AITER | {"VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": "1"}
GLM = (
    "zai-org/GLM-5.3-Flash --tensor-parallel-size 8 --enable-expert-parallel "
    "--distributed-executor-backend mp "
    "--attention-backend ROCM_AITER_MLA_SPARSE --max-num-batched-tokens 16384 --max-model-len 524288 "
    "--max-num-seqs 512 --language-model-only"
)
SERVED = {
    "glm-boot": (GLM, AITER),
    "glm-prefill-16k": (
        GLM + """ --kernel-config '{"enable_jit_warmup": false}'"""
        """ --compilation-config '{"cudagraph_mode": "FULL_AND_PIECEWISE"}'"""
        " --enable-prefix-caching --enable-logging-iteration-details",
        AITER | {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"},
    ),
    "deepseek-gsm8k": ("deepseek-ai/DeepSeek-R1 --tensor-parallel-size 8", FUSION),
    "shared-expert-routing": ("deepseek-ai/DeepSeek-R1 --tensor-parallel-size 8", FUSION),
    "indexer-kv-size": (
        "deepseek-ai/DeepSeek-V4.1-Flash --load-format dummy --tensor-parallel-size 8 "
        "--max-model-len 1048576 --max-num-seqs 16 --max-num-batched-tokens 8192 "
        """--gpu-memory-utilization 0.92 --attention-config '{"indexer_kv_dtype": "mxfp4"}'""",
        AITER,
    ),
    "attention-backend-throughput": (
        "Qwen/Qwen3-Next-80B-A3B-Instruct --tensor-parallel-size 8 --load-format dummy --dtype float16",
        {},
    ),
}
ALWAYS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "86400",
    "VLLM_ENGINE_READY_TIMEOUT_S": "86400",
    "HSA_DISABLE_COREDUMP_ON_EXCEPTION": "1",
}
PATHS = {"PATH", "PYTHONPATH", "TMPDIR", "VREPRO_EVENTS", "VLLM_RPC_BASE_PATH", "AITER_JIT_DIR"}
PATHS |= {"FLYDSL_RUNTIME_CACHE_DIR"}
PATHS |= launch.JIT_CACHES.keys()
PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
parsed = [parser.parse_args(["serve", *words]) for words in json.loads(sys.argv[1])]
print("ranks", [arguments.tensor_parallel_size for arguments in parsed])
"""


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, path in shipped_paths().items()
        if path.parent != shipped_models() and not has_parts(load_scenario(name).resolve())
    ],
)
def test_the_exact_command_and_environment(name, tmp_path, monkeypatch):
    scenario = load_scenario(name).resolve()
    ids = [str(number) for number in range(scenario.needs.gpus)]
    monkeypatch.setenv("VREPRO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hardware, "visible_gpus", lambda: (Gpus(len(ids), "amd", "MI355X"), ids[::-1]))
    monkeypatch.setattr(launch, "may_read_stacks", lambda: True)
    monkeypatch.setattr(launch, "inherited_env", dict)
    build = Build("current", "id", Path(sys.executable), tmp_path, native="the installed vLLM")
    env = launch.plan_launch(scenario, build, hardware.allocate_gpus(scenario), Cache(), tmp_path).env
    assert scenario.needs_server == (name in SERVED)
    command, variables = SERVED.get(name, ("", scenario.env))
    granted = {"HIP_VISIBLE_DEVICES": ",".join(ids), "VREPRO_BACKEND": scenario.backend}
    assert {name: value for name, value in env.items() if name not in PATHS} == ALWAYS | variables | granted
    assert env.keys() >= PATHS and "emulation/site" not in env["PYTHONPATH"]
    if command:
        start = ["python", "-m", "vllm.entrypoints.cli.main", "serve"]
        assert serve_command("python", scenario.model, scenario.flags) == [*start, *shlex.split(command)]


@pytest.mark.slow
def test_the_pinned_vllm_accepts_their_flags():
    commands = json.dumps([shlex.split(command) for command, _ in SERVED.values()])
    done = vrepro("python", "--describe", "MI355X", "-c", PARSE, commands)
    assert f"ranks {[8] * len(SERVED)}" in done.stdout, done.stderr


ABBREVIATIONS = """
known = parser._subparsers._group_actions[0].choices["serve"]._option_string_actions
for spelling, name in json.loads(sys.argv[2]).items():
    found = [known[f"-{spelling}"]] if f"-{spelling}" in known else [
        action for flag, action in known.items() if flag.startswith(f"--{spelling}")
    ]
    assert {*found} == {known[f"--{name}"]}, (spelling, [action.dest for action in found])
print("all alike")
"""


@pytest.mark.slow
def test_the_pinned_vllm_reads_aliases_and_abbreviations_as_we_do():
    spellings = [*ALIASES.keys() - {"O"}, *(flag.partition("|")[0] for flag in ABBREVIATED)]
    names = json.dumps({spelling: long_name(spelling) for spelling in spellings})
    done = vrepro("python", "--describe", "MI355X", "-c", PARSE + ABBREVIATIONS, "[]", names)
    assert "all alike" in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [one for one in shipped_paths() if "headline" in load_scenario(one).resolve().tags]
)
def test_a_headline_scenario_runs_dry_as_published(name, run, headline_configs):
    done = run(name, "--profile=dry", "--hf-config", headline_configs)
    assert done.exit_code == 0, done.failure
    assert done.result["flags"] == load_scenario(name).resolve().flags


@pytest.mark.slow
def test_ranks_may_wait_a_day_for_one_that_compiles(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "may_read_stacks", lambda: True)
    one, eight = (load_scenario("glm-boot").resolve(profile) for profile in ("mini", "mini-tp8"))
    with Cache() as cache:
        build = prepare_build(PINNED_RELEASE, [], cache)
        planned = launch.plan_launch(eight, build, hardware.allocate_gpus(eight), cache, tmp_path)
        names = ["distributed-timeout-seconds", "cpu-distributed-timeout-seconds"]
        assert planned.lifted_limits(eight) == dict.fromkeys(names, "86400")
        assert not planned.lifted_limits(one)


def test_a_scenario_that_names_the_bundled_backend_expects_its_ops():
    for scenario in (load_scenario(name).resolve() for name in shipped_paths()):
        if scenario.backend == "bundled" and scenario.needs_server:
            assert any(op.startswith("bundled/") for op in scenario.expect.ops.values()), scenario.name


@pytest.mark.slow
def test_a_model_that_needs_the_rust_frontend_boots_when_that_is_asked_for(run, headline_configs):
    settings = ("--set=env.VLLM_USE_RUST_FRONTEND=1", "--set=flags.language-model-only=null")
    done = run("glm-boot", "--profile=dry", "--hf-config", headline_configs, *settings)
    assert done.exit_code == 0, done.failure
    assert any("Rust frontend did not run" in line for line in done.result["hardware"]["unchecked"])
