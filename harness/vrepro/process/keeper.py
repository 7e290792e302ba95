"""Runs one command, and ends every process that it ever started once standard input closes.

The keeper adopts orphans, so a worker that renames itself, leaves its session or loses its parent is still
found by id. The kernel closes the pipe even when the owner gets SIGKILL. Run as a file, on the standard
library alone: `keeper.py STATUS_FD GRACE_SECONDS FOLDER COMMAND...`. It writes the command's pid, and later
its exit code, to STATUS_FD. At the end it removes the shared memory that they left, and FOLDER unless empty.
"""

import contextlib
import ctypes
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_SHARED_MEMORY = Path("/dev/shm")
_MOST_LOOKS = 8
_UNKILLABLE_SECONDS = 30  # a process stuck in the GPU driver ignores SIGKILL


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = int((stat / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.name))
    found = list(children.get(os.getpid(), []))
    for pid in found:
        found += children.get(pid, [])
    return found


def _shared_memory_of(pid: int | str) -> set[str]:
    names: list[str] = []
    with contextlib.suppress(OSError):
        names += Path(f"/proc/{pid}/maps").read_text(errors="replace").split()
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                names.append(str(descriptor.readlink()))
    return {name for name in names if name.startswith(f"{_SHARED_MEMORY}/")}


class SharedMemory:
    """Files that a killed process cannot remove. Ours are new ones that our processes were seen to use."""

    def __init__(self) -> None:
        self._others = self._listed()
        self._ours: set[str] = set()
        self._looks: dict[str, int] = {}
        self._next_look = 0.0

    @staticmethod
    def _listed() -> set[str]:
        return set(map(str, _SHARED_MEMORY.glob("*")))

    def look(self, *, now: bool = False) -> None:
        if not now and time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + 0.25
        if new := self._listed() - self._others - self._ours:
            self._ours |= new & set().union(*map(_shared_memory_of, descendants()))
            for name in new - self._ours:
                self._looks[name] = self._looks.get(name, 0) + 1
            self._others |= {name for name, looks in self._looks.items() if looks > _MOST_LOOKS}

    def remove(self) -> None:
        if left := self._ours & self._listed():
            everyone = (folder.name for folder in Path("/proc").glob("[0-9]*"))
            for name in left.difference(*map(_shared_memory_of, everyone)):
                with contextlib.suppress(OSError):
                    Path(name).unlink()


def _new_group() -> int:
    """A process group without the keeper, so that a command that signals its own group spares it.

    Its leader ends at once and is reaped later. A command that led the group could not call `setsid`.
    """
    if not (leader := os.fork()):
        os.setpgid(0, 0)
        os._exit(0)
    os.waitid(os.P_PID, leader, os.WEXITED | os.WNOWAIT)
    return leader


class Keeper:
    def __init__(self, status_fd: int, command: list[str]) -> None:
        self._status_fd = status_fd
        self._child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=_new_group())
        self._pid = self._child.pid
        self._report(self._pid)

    def _report(self, number: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._status_fd, b"%d\n" % number)

    def reap(self) -> bool:
        """Collect the dead; say whether any process is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self._report(os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:
            return False
        return True

    def end_all(self, grace: float) -> None:
        if grace:
            self._signal_all(signal.SIGTERM)
            self._signal_all(signal.SIGCONT)
        started = time.monotonic()
        while self.reap() and (waited := time.monotonic() - started) < grace + _UNKILLABLE_SECONDS:
            if waited >= grace:
                self._signal_all(signal.SIGKILL)
            time.sleep(0.02)

    @staticmethod
    def _signal_all(number: int) -> None:
        for pid in descendants():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # One GPU core dump can be hundreds of GiB, and holds the GPU while it is written.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    told_to_stop: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: told_to_stop.append(number))
    grace = float(sys.argv[2])
    memory, keeper = SharedMemory(), Keeper(int(sys.argv[1]), sys.argv[4:])
    while keeper.reap() and not told_to_stop:
        memory.look()
        if select.select([sys.stdin], [], [], 0.05)[0]:
            grace = float(sys.stdin.read() or grace)  # the owner may choose another grace as it leaves
            break
    memory.look(now=True)
    keeper.end_all(grace)
    memory.remove()
    if folder := sys.argv[3]:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
