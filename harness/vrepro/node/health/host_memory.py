"""How much memory the host has left. A dry run maps far more than that, and counts on touching little."""

import contextlib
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


def require_free_memory() -> None:
    if (free := free_bytes()) < _LEAST_FREE_BYTES:
        raise EmulationError(
            f"the dry run was stopped with only {max(free, 0) >> 20} MiB of the host's memory left; "
            "free some, or shorten the prompts"
        )
