"""The memory and cores that the host has. A dry run maps far more memory, and counts on touching little."""

import contextlib
import os
from pathlib import Path

import psutil

from vrepro.errors import EmulationError

_LEAST_FREE_BYTES = 512 << 20
_CGROUP = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # outside a container there is no file, or it says "max"
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))["anon"]
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used))
    return free


def usable_cores() -> float:
    """A container may see every core of its host, and be allowed the time of only a few."""
    cores = float(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, quota / period)
    return cores


def require_free_memory() -> None:
    if (free := free_bytes()) < _LEAST_FREE_BYTES:
        raise EmulationError(
            f"the dry run was stopped with only {max(free, 0) >> 20} MiB of the host's memory left; "
            "free some, or shorten the prompts"
        )
