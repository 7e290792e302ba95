"""Where a GPU memory fault happened, read from the log of a run whose launches were serialized.

In any other log the fault surfaces at some later call, and this would blame innocent code.
"""

import itertools
import re
from dataclasses import dataclass

from vrepro.diagnose.launches import KernelLaunch
from vrepro.diagnose.patterns import ILLEGAL_ACCESS
from vrepro.diagnose.reader import LogReader
from vrepro.diagnose.tracebacks import FRAME, Frame, Raised, Traceback
from vrepro.redaction import redact
from vrepro.text import printable

_TRITON_LAUNCH = re.compile(r"(\w+)\[(?:[^\[\]]|\[[^\[\]]*\])*(?:\]\(|$)")
_INDUCTOR_LAUNCH = re.compile(r"\b(triton_\w+)\.run\(")
_PID = re.compile(rb"pid=(\d{1,10})")
_HIP_LOG_LINE = re.compile(r":\d:[\w. ]{0,60}:[\d ]{1,8}: \d+ us:.*\n")
_THREAD = re.compile(r"(Current thread|Thread) 0x([0-9a-f]+).* \(most recent call first\):")
_ABORT = b"Fatal Python error: Aborted"
_LONGEST_DUMP = 4_000_000


@dataclass(frozen=True)
class FaultSite:
    kernel: str | None
    stack: list[str]  # as Python prints it, innermost call last
    in_graph_replay: bool


@dataclass(frozen=True)
class _Thread:
    id: int
    is_current: bool
    stack: list[str]  # innermost call last


def find_fault_site(log: bytes) -> FaultSite | None:
    """None if the log shows no memory fault."""
    reader = LogReader()
    reader.feed(log)
    scan = reader.scan()
    if not scan.facts().memory_faults:
        return None
    launches = scan.launches.newest_first
    if raised := _first_illegal_access(scan.tracebacks()):
        stack, pid = raised
        own = [launch for launch in launches if pid and launch.pid == pid]
    elif thread := _launching_thread(_dumped_threads(log), launches):
        stack = thread.stack
        own = [launch for launch in launches if launch.thread == thread.id]
    else:
        stack, own = [], []
    frames = Raised(stack=stack).frames()
    in_graph_replay = any(_is_graph_replay(frame) for frame in frames)
    reported = scan.notes["kernel"][1] if "kernel" in scan.notes else None
    # A replay logs no launches, so the last one logged came before the graph.
    inferred = None if in_graph_replay else _kernel_in(frames) or _last_kernel(own or launches)
    shown = [redact(printable(line)) for line in stack if line.strip(" ^~")]
    kernel = reported or inferred
    return FaultSite(kernel and redact(kernel), shown, in_graph_replay)


def _first_illegal_access(tracebacks: list[Traceback]) -> tuple[list[str], int | None] | None:
    """Its stack and its process. The runtime repeats the error at every later call."""
    for traceback in tracebacks:
        for raised in traceback.chain:
            if raised.frames() and ILLEGAL_ACCESS.search(raised.message[0]):
                pid = _PID.search(traceback.writer)
                return raised.stack, int(pid[1]) if pid else None
    return None


def _dumped_threads(log: bytes) -> list[_Thread]:
    """The threads of the first process to abort, as faulthandler printed them."""
    dump = log.partition(_ABORT)[2][:_LONGEST_DUMP].partition(_ABORT)[0].decode(errors="replace")
    threads: list[_Thread] = []
    # faulthandler writes a line in pieces, so the launches of other ranks land inside its lines.
    for line in _HIP_LOG_LINE.sub("", dump).splitlines():
        if header := _THREAD.search(line):
            threads.append(_Thread(int(header[2], 16), header[1] != "Thread", []))
        elif line.startswith("Extension modules:"):
            break
        elif threads and ", in " not in line and FRAME.match(line):  # a traceback's frames have the comma
            threads[-1].stack.insert(0, line)
    return [thread for thread in threads if thread.stack]


def _launching_thread(threads: list[_Thread], launches: list[KernelLaunch]) -> _Thread | None:
    """ROCm aborts from a thread of its own, so the dump seldom marks the one that launched the kernel."""
    by_id = {thread.id: thread for thread in threads}
    launching = [by_id[launch.thread] for launch in launches if launch.thread in by_id]
    current = [thread for thread in threads if thread.is_current]
    main = threads[-1:]
    return next(iter([*launching, *current, *main]), None)


def _is_graph_replay(frame: Frame) -> bool:
    return frame.function == "replay" and frame.file.endswith("torch/cuda/graphs.py")


def _kernel_in(frames: list[Frame]) -> str | None:
    """A Triton kernel is named by the source line that launches it."""
    for caller, callee in reversed(list(itertools.pairwise(frames))):
        is_launch = callee.function == "<lambda>" and callee.file.endswith("triton/runtime/jit.py")
        if found := (_TRITON_LAUNCH if is_launch else _INDUCTOR_LAUNCH).search(caller.source):
            return found[1]
    return None


def _last_kernel(launches: list[KernelLaunch]) -> str | None:
    """None if several processes were in different kernels: any of them may have faulted."""
    last_by_process = {launch.pid: launch.kernel for launch in reversed(launches)}
    kernels = set(last_by_process.values())
    return kernels.pop() if len(kernels) == 1 else None
