"""The environment in which the build's Python runs, for servers and scripts alike."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from vrepro.builds import PINNED_RELEASE, Build
from vrepro.builds.aiter import pin_in, python_needs
from vrepro.builds.aiter_jit import aiter_jit_folder, flydsl_folder
from vrepro.builds.cache import Cache
from vrepro.builds.installed import identify
from vrepro.builds.resolver import added_packages
from vrepro.builds.sources import op_declarations
from vrepro.builds.trees import BASE_DOCKERFILE
from vrepro.digests import digest
from vrepro.errors import UntestableError
from vrepro.gpus import VISIBILITY_VARIABLES
from vrepro.node.health.hardware import GpuAllocation
from vrepro.node.server.container import container_settings, visible_inside
from vrepro.node.server.missing_modules import MissingModules
from vrepro.node.server.stacks import may_read_stacks
from vrepro.paths import BACKENDS_PACKAGE
from vrepro.process.container_tree import ContainerTree
from vrepro.process.enter_container import RUN_VARIABLE
from vrepro.process.tree import ProcessTree
from vrepro.records import BuildRecord
from vrepro.scenario import Scenario
from vrepro.scenario.secrets import masked
from vrepro.syntax.flags import long_name, world_size
from vrepro_backends.emulation.config import VARIABLE as EMULATION_VARIABLE
from vrepro_backends.emulation.config import Config as Emulation

_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",  # a run keeps to one node
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "HSA_DISABLE_COREDUMP_ON_EXCEPTION": "1",
}
# A first compile can outlast vLLM's own limits, and our stall detector tells that from a hang.
_A_DAY = "86400"
_STEP_TIMEOUT, _READY_TIMEOUT = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "VLLM_ENGINE_READY_TIMEOUT_S"
JIT_CACHES = {"VLLM_CACHE_ROOT": "vllm", "TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
_FLYDSL_CACHE = "FLYDSL_RUNTIME_CACHE_DIR"
_AITER_CACHES = ("AITER_JIT_DIR", _FLYDSL_CACHE)
# Ray's own settings would send a vLLM that uses Ray to the cluster whose GPUs this job already holds.
# PYTHONSAFEPATH reaches AITER's code generators, which import their sibling modules.
_NOT_INHERITED = re.compile(
    r"RAY_|VREPRO_(?!CACHE$|OPS$)|(HIP|CUDA|ROCR)_VISIBLE_DEVICES$|PYTHON(SAFE)?PATH$"
    r"|PYTHONOPTIMIZE$|PYTEST_ADDOPTS$"  # These would turn asserts or tests off.
)
_BEARS_ON_VLLM = re.compile(
    r"(VLLM|VREPRO|AITER|HIP|HSA|ROCM|ROCR|AMD|GPU|CUDA|NCCL|RCCL|GLOO|TORCH\w*|PYTORCH|TRITON|OMP|HF)_"
)
_NOT_RECORDED = ("VREPRO_EVENTS", "VREPRO_BYTECODE", "VLLM_RPC_BASE_PATH", EMULATION_VARIABLE, RUN_VARIABLE)


@dataclass(frozen=True)
class Launch:
    build: Build
    env: dict[str, str]
    scratch: Path
    cache: Cache
    deviations: tuple[str, ...] = ()
    emulation: Emulation | None = None

    @property
    def events(self) -> Path:
        return Path(self.env["VREPRO_EVENTS"])

    @cached_property
    def modules(self) -> MissingModules:
        return MissingModules(self.build, self.env, self.cache)

    def lifted_limits(self, scenario: Scenario) -> dict[str, str]:
        """Flags that let ranks wait for one that compiles, past RCCL's ten minutes and gloo's thirty."""
        if scenario.dry or world_size(scenario.flags) == 1 or not may_read_stacks():
            return {}
        return {long_name(setting): _A_DAY for setting in self.modules.identity.timeouts}

    def start(
        self, command: Sequence[str], on_output: Callable[[bytes], object], env: Mapping[str, str], cwd: Path
    ) -> ProcessTree:
        if self.build.container and command[0] == str(self.build.python):
            return ContainerTree(self.build.container.engine, command, on_output, env, cwd)
        return ProcessTree(command, on_output, env=env, cwd=cwd)

    def recorded_env(self, scenario: Scenario) -> dict[str, str]:
        names = sorted(name for name in self.env if name in scenario.env or _BEARS_ON_VLLM.match(name))
        if self.build.container:
            passed_in = json.loads(self.env[RUN_VARIABLE])["variables"]
            names = [name for name in names if name in passed_in or name.startswith("VREPRO_")]
        return masked({name: self.env[name] for name in names if name not in _NOT_RECORDED})


def inherited_env() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _NOT_INHERITED.match(name)}


def safe_path_option(python_version: str) -> list[str]:
    """Keeps a script's folder from standing before the build on the path."""
    return ["-P"] if python_version and Version(python_version) >= Version("3.11") else []


def shadows_in(folder: Path) -> list[Path]:
    """What a Python that starts in this folder would import in place of the build."""
    packages = [folder / name for name in ("vllm", "aiter")]
    return [path for path in packages if (path / "__init__.py").exists()] + [
        path.with_suffix(".py") for path in packages if path.with_suffix(".py").exists()
    ]


def exported_env() -> dict[str, str]:
    """The user's own variables that bear on vLLM, without secrets. Those for caches and downloads do not."""
    bearing = (pair for pair in inherited_env().items() if _BEARS_ON_VLLM.match(pair[0]))
    return masked({name: value for name, value in bearing if not name.startswith(("VREPRO_CACHE", "HF_"))})


def _loopback_past_proxies(env: Mapping[str, str]) -> dict[str, str]:
    """A proxy cannot reach the server. Programs differ in which spelling of the variable they read."""
    if not any(re.fullmatch(r"(?i)(https?|all)_proxy", name) for name in env):
        return {}
    listed = env.get("no_proxy") or env.get("NO_PROXY")
    hosts = listed if listed == "*" else ",".join(filter(None, [listed, "127.0.0.1,localhost"]))
    return dict.fromkeys(("no_proxy", "NO_PROXY"), hosts)


def _python_path(
    scenario: Scenario, build: Build, allocation: GpuAllocation, cache: Cache, scratch: Path
) -> str:
    # A link in a folder of its own, since our package's real folder also holds the harness's dependencies.
    backends = scratch / "path" / BACKENDS_PACKAGE.name
    backends.parent.mkdir()
    backends.symlink_to(BACKENDS_PACKAGE)
    folders = [
        # A described GPU that computes values has stand-ins for AITER, and reads only its tables.
        (scenario.dry or not allocation.described) and build.aiter and build.aiter.path,
        build.aiter
        and scenario.dry
        and added_packages(python_needs(build.aiter), identify(build.python), {}, cache),
        allocation.described and backends / "emulation" / "site",
        scenario.backend == "bundled" and backends / "bundled" / "site",
        build.tree,
        *build.added,
        backends.parent,
        scenario.env.get("PYTHONPATH"),
        # An installed vLLM may count on the node's own.
        build.compiled and not build.container and os.environ.get("PYTHONPATH"),
    ]
    return os.pathsep.join(str(folder) for folder in folders if folder)


def _our_plugins(python_path: str) -> list[str]:
    found = metadata.distributions(path=python_path.split(os.pathsep))
    return [
        point.name
        for one in found
        for point in one.entry_points
        if point.value.startswith(BACKENDS_PACKAGE.name)
    ]


def _aiter_pin(build: Build, sources: Path | None) -> str | None:
    if not (sources and (sources / BASE_DOCKERFILE).exists()) or (build.aiter and not build.aiter.is_pin):
        return None
    return pin_in((sources / BASE_DOCKERFILE).read_text())


def _emulation(
    scenario: Scenario,
    build: Build,
    allocation: GpuAllocation,
    op_sources: Path | None,
    env: Mapping[str, str],
) -> Emulation | None:
    if not allocation.described:
        return None
    if not scenario.dry:
        compiles = env.get("VREPRO_TORCH_COMPILE") == "1"
        return Emulation(
            allocation.described,
            "cuda" if allocation.ids else "cpu",
            scenario.memory_check,
            compiles,
            stall_seconds=scenario.timeouts.stall,
            aiter_tables=str(build.aiter.path) if build.aiter else None,
            batches=scenario.batches,
        )
    return Emulation(
        allocation.described,
        "dry",
        scenario.memory_check,
        scenario.dry.compile,
        batches=scenario.batches,
        rank=scenario.dry.rank,
        hf_config=scenario.hf_config,
        op_sources=str(op_sources),
        aiter_pin=_aiter_pin(build, op_sources),
        aiter=("pinned" if build.aiter.is_pin else "other") if build.aiter else None,
        stall_seconds=scenario.timeouts.stall,
    )


def plan_launch(
    scenario: Scenario, build: Build, allocation: GpuAllocation, cache: Cache, scratch: Path
) -> Launch:
    op_sources, caveat = op_declarations(build, cache) if scenario.dry else (None, None)
    inherited = inherited_env()
    (scratch / "tmp").mkdir(exist_ok=True)
    sockets = {"VLLM_RPC_BASE_PATH": str(scratch), "TMPDIR": str(scratch / "tmp")}
    # Without stacks, a rank that spins looks busy, so vLLM's limit on a step is all that finds a hang.
    lifted = dict.fromkeys([_READY_TIMEOUT, *([_STEP_TIMEOUT] if may_read_stacks() else [])], _A_DAY)
    env = lifted | inherited | dict(build.variables) | _DEFAULTS | sockets
    if not build.compiled:
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # the cache is ours, and each process would compile anew
        env["VREPRO_BYTECODE"] = str(cache.entry("jit", f"bytecode-{PINNED_RELEASE}"))
    env["PATH"] = os.pathsep.join([str(build.python.parent), env.get("PATH", os.defpath)])
    jit = scratch / "jit"
    if scenario.jit_cache == "warm":
        jit = cache.entry(
            "jit", digest([build.id, scenario.backend, str(allocation.described), str(allocation.gpus.name)])
        )
    env |= {name: str(jit / folder) for name, folder in JIT_CACHES.items()}
    if build.aiter or build.container or (build.compiled and "AITER_JIT_DIR" not in inherited):
        is_warm = scenario.jit_cache == "warm"
        aiter_jit = aiter_jit_folder(build, allocation.gpus, cache, None if is_warm else jit)
        env["AITER_JIT_DIR"] = str(aiter_jit)
        if build.container or _FLYDSL_CACHE not in inherited:
            env[_FLYDSL_CACHE] = str(flydsl_folder(build, aiter_jit, cache))
    env |= scenario.env
    env |= _loopback_past_proxies(env)
    for name in VISIBILITY_VARIABLES:
        env.pop(name, None)  # a reporter's GPU numbers would name GPUs that others were granted
    env |= allocation.variables
    env |= {
        "PYTHONPATH": _python_path(scenario, build, allocation, cache, scratch),
        "VREPRO_BACKEND": scenario.backend,
        "VREPRO_EVENTS": str(scratch / "events.jsonl"),
    }
    if "VLLM_PLUGINS" in env:  # vLLM skips every plugin that this list leaves out
        env["VLLM_PLUGINS"] = ",".join(filter(None, [env["VLLM_PLUGINS"], *_our_plugins(env["PYTHONPATH"])]))
    if emulation := _emulation(scenario, build, allocation, op_sources, env):
        env |= emulation.as_env()
    if build.container:
        env |= visible_inside(allocation)
        ours = {
            *_DEFAULTS,
            *sockets,
            *scenario.env,
            *allocation.variables,
            *JIT_CACHES,
            *lifted,
            *_AITER_CACHES,
        }
        ours |= env.keys() - inherited.keys()
        caches = [Path(env[name]) for name in (*JIT_CACHES, *_AITER_CACHES) if name in scenario.env]
        env[RUN_VARIABLE] = container_settings(
            scenario, build.container, allocation, env, ours, [scratch, *caches], jit / "home"
        )
    return Launch(build, env, scratch, cache, (caveat,) if caveat else (), emulation=emulation)


def verify_build(launch: Launch) -> BuildRecord:
    """What will really run; refuses if that is not the build asked for."""
    build, identity = launch.build, launch.modules.identity
    if identity.package not in (build.package, build.package.resolve()):
        raise UntestableError(
            f"asked for vLLM {build.spec} at {build.package}, but its Python imports {identity.package}; "
            "remove what shadows it, or run `vrepro clean --all`"
        )
    found = {name: value for name, value in vars(identity).items() if name in BuildRecord.model_fields}
    found["commit"] = build.commit or identity.commit
    found |= {"interpreter": str(build.python), "tree": build.tree and str(build.tree)}
    found |= {"native": build.native, "image_digest": build.container and build.container.digest}
    found |= {"added": list(map(str, build.added))}
    if build.aiter:
        found |= {"aiter": build.aiter.commit, "aiter_tree": str(build.aiter.path)}
    return BuildRecord(
        spec=build.spec, id=build.id, modified=build.modified, patches=list(build.patches), **found
    )
