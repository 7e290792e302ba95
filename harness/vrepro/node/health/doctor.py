"""Everything that `vrepro doctor` asks of one node. It changes nothing there but to make cache folders."""

import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

from vrepro.builds.images import NoEngineError, find_engine
from vrepro.builds.installed import find_installed
from vrepro.gpus import (
    KFD,
    amd_gpu_properties,
    gpu_memory,
    local_gpus,
    render_node,
    usable_amd_gpus,
    visible_gpus,
)
from vrepro.node.health import checks
from vrepro.node.health.before_run import doubted_gpus
from vrepro.node.health.checks import HealthCheck
from vrepro.node.models.hub import DownloadError, hub_models, missing_files
from vrepro.node.server.launch import JIT_CACHES
from vrepro.paths import cache_root
from vrepro.process.scratch import LONGEST_FOR_VLLM, temp_root
from vrepro.process.tools import ToolError, run_tool
from vrepro.records import Record
from vrepro.scenario import Scenario
from vrepro.scenario.files import miniature_folder
from vrepro.scenario.schema import AUTO


class NodeReport(Record):
    node: str
    gpus: int = 0
    findings: list[HealthCheck]


def _gpus(scenario: Scenario) -> Iterator[HealthCheck]:
    gpus, ids = visible_gpus()
    if KFD.exists():
        yield checks.device_files(map(render_node, usable_amd_gpus() or amd_gpu_properties()))
    if not gpus.count:
        fix = "only scenarios with `describe` run here, on a described GPU; real ones need the amdgpu driver"
        yield HealthCheck(check="GPUs", level="warning", says="none found", fix=fix)
        return
    yield HealthCheck(check="GPUs", says=str(gpus))
    yield checks.free_gpu_memory(gpu_memory(gpus.vendor, ids), scenario)
    if doubted := sorted(path.name for path in doubted_gpus().glob("*")):
        says = f"the last run on GPU {', '.join(doubted)} ended in a fault"
        yield HealthCheck(
            check="GPUs", level="warning", says=says, fix="none yet: the next run tests them first"
        )


def _model(scenario: Scenario, env: dict[str, str]) -> Iterator[HealthCheck]:
    model = scenario.model or ""
    if model == AUTO:
        yield HealthCheck(check="model", says=f"{model} is made here, from the real model's config")
    elif miniature_folder(model) or Path(model, "config.json").is_file():
        yield HealthCheck(check="model", says=f"{model} is here")
    elif model.startswith(("/", ".")):
        says = f"{model} has no config.json"
        yield HealthCheck(check="model", level="error", says=says, fix="copy or mount it")
    for wanted in hub_models(scenario):
        try:
            missing = missing_files(wanted, env)
        except DownloadError as error:
            yield HealthCheck(check="model", level="error", says=error.says, fix=error.fix)
            continue
        if missing:
            says = f"the first run would download {sum(missing.values()) / 1e9:.1f} GB of {wanted.name}"
            yield HealthCheck(
                check="model", level="warning", says=says, fix="none: it takes no GPU until then"
            )
        else:
            yield HealthCheck(check="model", says=f"{wanted.name} is in {wanted.cache(env)}")


def _software(scenario: Scenario) -> Iterator[HealthCheck]:
    yield HealthCheck(
        check="versions", says=f"Python {platform.python_version()}, Linux {platform.release()}"
    )
    if not shutil.which("git"):
        yield HealthCheck(check="git", level="error", says="not found", fix="install git, which builds need")
    if installed := find_installed():
        python, found = installed
        says = f"{found.version} in {python}; torch {found.torch}, ROCm {found.rocm}, AITER {found.aiter}"
        yield HealthCheck(check="vLLM", says=says)
        if local_gpus().vendor == "amd" and not found.rocm:
            says = "its torch is not a ROCm build"
            yield HealthCheck(check="vLLM", level="error", says=says, fix="install vLLM's ROCm wheel")
    else:
        yield HealthCheck(
            check="vLLM", says="none is installed; builds come from releases, commits or images"
        )
    try:
        engine = find_engine()
        yield HealthCheck(check="containers", says=run_tool([engine, "--version"], "run it").strip())
    except (NoEngineError, ToolError) as error:
        says, fix = error.args[0], NoEngineError.fix
        is_needed = (scenario.build or "").startswith("image:")
        yield HealthCheck(check="containers", level="error" if is_needed else "warning", says=says, fix=fix)


def examine(scenario: Scenario) -> NodeReport:
    """`scenario` says which model, variables and flags to check for."""
    env = dict(os.environ) | scenario.env
    own_caches = [name for name in (*JIT_CACHES, "AITER_JIT_DIR") if name in env]
    builds = [
        *checks.build_folders(env),
        *cache_root().glob("jit/*/aiter"),
        *cache_root().glob("jit/*/home/.aiter/jit"),
    ]
    findings = [
        *_gpus(scenario),
        checks.shared_memory(scenario),
        checks.writable("cache", cache_root(), "VREPRO_CACHE"),
        checks.writable("JIT caches", cache_root() / "jit", "VREPRO_CACHE"),
        *(checks.writable(name, Path(env[name]), name) for name in own_caches),
        checks.writable("temporary files", Path(temp_root(LONGEST_FOR_VLLM)), "TMPDIR"),
        checks.build_locks(builds),
        checks.stacks(),
        *_model(scenario, env),
        *_software(scenario),
    ]
    return NodeReport(node=platform.node(), gpus=local_gpus().count, findings=findings)
