"""Python stacks of running processes, by py-spy."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

_SECONDS_FOR_A_DUMP = 15
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_STATUS = Path("/proc/self/status")
_CAP_SYS_PTRACE = 1 << 19
NO_STACKS_FIX = "run `sysctl kernel.yama.ptrace_scope=0`, or give the container --cap-add SYS_PTRACE"


@dataclass(frozen=True)
class StackFrame:
    function: str
    file: str
    line: int


@dataclass(frozen=True)
class Stack:
    pid: int
    frames: tuple[StackFrame, ...]
    """The main thread, innermost first."""
    text: str
    """All threads, for the evidence."""


def may_read_stacks() -> bool:
    """Whether the kernel lets py-spy read a process that is not its child. Ubuntu's default does not."""
    scope = int(_PTRACE_SCOPE.read_text()) if _PTRACE_SCOPE.exists() else 0
    capabilities = re.search(r"CapEff:\s*(\w+)", _STATUS.read_text())
    return scope == 0 or (scope < 3 and bool(capabilities and int(capabilities[1], 16) & _CAP_SYS_PTRACE))


def take_stack(process: psutil.Process, title: str) -> Stack:
    """Has no frames where py-spy may not read the process, as in a container without SYS_PTRACE."""
    py_spy = shutil.which("py-spy", path=Path(sys.executable).parent) or shutil.which("py-spy") or "py-spy"
    heading = f"=== {title} (pid {process.pid})\n"
    command = [py_spy, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(process.pid)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_SECONDS_FOR_A_DUMP, check=True
        )
        threads = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return Stack(process.pid, (), f"{heading}no stack: {getattr(error, 'stderr', None) or error}\n")
    main: tuple[StackFrame, ...] = ()
    lines = []
    for thread in threads:
        frames = tuple(
            StackFrame(frame["name"], frame["filename"], frame["line"]) for frame in thread["frames"]
        )
        if thread.get("thread_name") == "MainThread" or thread.get("os_thread_id") == process.pid or not main:
            main = frames
        lines.append(f"Thread {thread.get('thread_name') or thread['thread_id']}\n")
        lines += [f"    {frame.function} ({frame.file}:{frame.line})\n" for frame in frames]
    return Stack(process.pid, main, heading + "".join(lines))
