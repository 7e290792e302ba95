"""Single checks of a node. Each says what it found and how to fix any problem."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

import psutil

from vrepro.gpus import GpuMemory
from vrepro.node.server.stacks import NO_STACKS_FIX, may_read_stacks
from vrepro.records import Record
from vrepro.scenario import Scenario
from vrepro.syntax.flags import world_size

_GIB = 1 << 30
_LEAST_DISK, _ENOUGH_DISK = 0.1 * _GIB, 20 * _GIB
_LEAST_SHM, _ENOUGH_SHM = 0.25 * _GIB, 2 * _GIB
_SHARE_FOR_A_SCRIPT = 0.9
_IDLE_MIB = 1024  # An idle GPU's driver holds a few hundred.
# AITER and torch build under a file that they remove afterwards, and wait for ever for one that is left.
_BUILD_LOCKS = ("lock_*", "build/lock_*", "build/*/build/lock", "*/*/lock")


class HealthCheck(Record):
    check: str
    level: Literal["ok", "skipped", "warning", "error"] = "ok"
    says: str
    fix: str | None = None


def device_files(render_nodes: Iterable[str], dev: Path = Path("/dev")) -> HealthCheck:
    paths = [dev / "kfd", *(dev / "dri" / name for name in render_nodes)]
    if missing := [path for path in paths if not path.exists()]:
        fix = "in a container, add --device /dev/kfd --device /dev/dri; on a host, load the amdgpu driver"
        return HealthCheck(check="device files", level="error", says=f"{missing[0]} is missing", fix=fix)
    if closed := [path for path in paths if not os.access(path, os.R_OK | os.W_OK)]:
        fix = f"add this user to group {closed[0].stat().st_gid} (render or video), and start Ray again"
        return HealthCheck(
            check="device files", level="error", says=f"{closed[0]} may not be opened", fix=fix
        )
    return HealthCheck(check="device files", says=f"/dev/kfd and {len(paths) - 1} render nodes can be opened")


def free_gpu_memory(memory: Mapping[str, GpuMemory], scenario: Scenario) -> HealthCheck:
    if not memory:
        fix = "make /sys/class/drm readable, or busy GPUs will be noticed only by vLLM"
        return HealthCheck(check="GPU memory", level="warning", says="it cannot be read", fix=fix)
    # With no share given, vLLM takes whatever is free, so what others hold would read as lost KV cache.
    wanted = 1.0 if scenario.needs_server else _SHARE_FOR_A_SCRIPT
    with contextlib.suppress(ValueError, TypeError):  # a wrong value is for vLLM to refuse
        wanted = float(scenario.flags.get("gpu-memory-utilization", wanted))
    if busy := [
        name for name, one in memory.items() if one.used_mib > max((1 - wanted) * one.total_mib, _IDLE_MIB)
    ]:
        says = ", ".join(f"GPU {name} has {memory[name].used_mib / 1024:.1f} GiB in use" for name in busy)
        fix = "find the owner with `amd-smi process` or `nvidia-smi`, or lower gpu-memory-utilization"
        return HealthCheck(check="GPU memory", level="error", says=says, fix=fix)
    least = min(one.total_mib - one.used_mib for one in memory.values())
    return HealthCheck(check="GPU memory", says=f"at least {least / 1024:.0f} GiB free on each GPU")


def shared_memory(scenario: Scenario, folder: Path = Path("/dev/shm")) -> HealthCheck:
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    finding = HealthCheck(check="/dev/shm", says=f"{free / _GIB:.2f} GiB free")
    if free < _ENOUGH_SHM:
        finding.level = "error" if free < _LEAST_SHM and world_size(scenario.flags) > 1 else "warning"
        finding.fix = "ranks talk through it; use --shm-size 16g, or a memory-backed emptyDir in Kubernetes"
    return finding


def writable(check: str, folder: Path, variable: str) -> HealthCheck:
    """Also whether its disk has room."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        fix = f"make it writable, or point {variable} elsewhere"
        return HealthCheck(
            check=check, level="error", says=f"cannot write {folder}: {error.strerror}", fix=fix
        )
    free = shutil.disk_usage(folder).free
    finding = HealthCheck(check=check, says=f"{folder} has {free / _GIB:.1f} GiB free")
    if free < _ENOUGH_DISK:
        finding.level = "error" if free < _LEAST_DISK else "warning"
        finding.fix = f"free some space (`vrepro clean` drops old builds), or point {variable} elsewhere"
    return finding


def stacks() -> HealthCheck:
    if may_read_stacks():
        return HealthCheck(check="stacks", says="py-spy may read those of a stalled server")
    says = "py-spy may not read a server's stacks, so only vLLM's own time limit finds a rank that spins"
    return HealthCheck(check="stacks", level="warning", says=says, fix=NO_STACKS_FIX)


def _open_files() -> Iterator[str]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            yield from (file.path for file in process.open_files())


def stale_locks(folders: Iterable[Path]) -> list[Path]:
    """Locks that no process holds open. We cannot see other users' open files, so theirs are left out."""
    locks = []
    for path in {path for folder in folders for pattern in _BUILD_LOCKS for path in folder.glob(pattern)}:
        with contextlib.suppress(OSError):
            if path.is_file() and os.geteuid() in (0, path.stat().st_uid):
                locks.append(path.resolve())
    held = set(_open_files()) if locks else set()
    return sorted(path for path in locks if str(path) not in held and path.exists())


def build_locks(folders: Iterable[Path]) -> HealthCheck:
    if stale := stale_locks(folders):
        says = f"no process here holds {', '.join(map(str, stale[:3]))}, so a build would wait for ever"
        fix = "delete it, unless another machine is building in the same folder"
        return HealthCheck(check="build locks", level="warning", says=says, fix=fix)
    return HealthCheck(check="build locks", says="none is stale")


def build_folders(env: Mapping[str, str]) -> list[Path]:
    """Where AITER and torch build kernels."""
    return [
        Path(env.get("AITER_JIT_DIR") or Path.home() / ".aiter/jit"),
        Path(env.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache/torch_extensions"),
    ]
