"""The kernel launches that HIP logs from AMD_LOG_LEVEL=3 on. At level 4 each names its process and thread."""

import re
from typing import NamedTuple

_LAUNCH = re.compile(
    r"(?:\[pid:(?P<pid>\d{1,10}) +tid: ?0x(?P<thread>[0-9a-f]{1,16})\] )?"
    r"ShaderName : (?:void )?(?P<kernel>(?:\(anonymous namespace\)|[\w:.]){1,200})"
)
_MOST_THREADS = 512


class KernelLaunch(NamedTuple):
    kernel: str
    pid: int | None
    thread: int | None  # the same number as in faulthandler's "Thread 0x..."


class KernelLaunches:
    """Keeps the last launch of each thread."""

    def __init__(self) -> None:
        self._last: dict[tuple[int | None, int | None], KernelLaunch] = {}

    def read(self, text: str) -> None:
        if "ShaderName" not in text or not (found := _LAUNCH.search(text)):
            return
        pid, thread = (int(found["pid"]), int(found["thread"], 16)) if found["pid"] else (None, None)
        self._last.pop((pid, thread), None)
        if len(self._last) >= _MOST_THREADS:
            del self._last[next(iter(self._last))]
        self._last[pid, thread] = KernelLaunch(found["kernel"], pid, thread)

    @property
    def newest_first(self) -> list[KernelLaunch]:
        return list(reversed(self._last.values()))
