"""What vLLM's processes tell the harness: one JSON object a line, appended to `$VREPRO_EVENTS`."""

import contextvars
import functools
import json
import os
from typing import Literal

TEST_VARIABLE = "VREPRO_TEST"  # set while a test of a `pytest` step runs
COUNTED_REQUEST = "vrepro-work"  # in the id of a request whose work a dry run counts
KernelKind = Literal["aiter", "aiter_native", "compiled_op", "torch", "triton"]


class UntestableError(RuntimeError):
    """Our own scaffolding fell short, so the run says nothing about the build."""


def _emit(event: str, **fields: object) -> None:
    path = os.environ.get("VREPRO_EVENTS")
    if not path:
        return
    line = json.dumps({"event": event, **fields}) + "\n"
    # One write to a file opened for appending, so that ranks never interleave.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    try:
        os.write(descriptor, line.encode())
    finally:
        os.close(descriptor)


@functools.cache
def op_ran(op: str, implementation: str) -> None:
    """Record that `implementation` really computed `op`. Cheap enough for every forward pass."""
    _emit("op", op=op, implementation=implementation)


called_by_bundled_op = contextvars.ContextVar("called_by_bundled_op", default=False)


def stand_in_ran(op: str, implementation: str) -> None:
    """As `op_ran`, but silent inside an op of the bundled backend, which records itself."""
    if not called_by_bundled_op.get():
        op_ran(op, implementation)


@functools.cache
def unchecked(what: str) -> None:
    """Record something that this run does not check, as a sentence for the result."""
    _emit("unchecked", what=what)


@functools.cache
def replaced(part: str) -> None:
    """Record that the bundled backend took the place of this class or function of the build."""
    _emit("replaced", part=part)


@functools.cache
def deviation(what: str) -> None:
    """Record a way in which the run differs from one on a real GPU, such as a guess, as a sentence."""
    _emit("deviation", what=what)


@functools.cache
def skipped(kind: KernelKind, name: str) -> None:
    """Record that a dry run left out the kernel `name`."""
    _emit("skipped", kind=kind, name=name)


@functools.cache
def patched(name: str, reason: str) -> None:
    _emit("patched", name=name, reason=reason)


@functools.cache
def patch_missed(name: str, reason: str) -> None:
    """Record that this build lacks the target of a patch."""
    _emit("patch_missed", name=name, reason=reason)


@functools.cache
def kernel_chosen(job: str, name: str) -> None:
    _emit("kernel", job=job, name=name)


def weights_loaded(size: int) -> None:
    _emit("weights", size=size)


def tensors_loaded(count: int) -> None:
    _emit("tensors_loaded", count=count)


def work_counted(sites: dict[str, list[dict[str, object]]]) -> None:
    """Record the counts so far, by phase."""
    _emit("work", sites=sites)


def fusions_matched(matches: dict[str, int]) -> None:
    """Record the totals so far, by pass."""
    _emit("fusions", matches=matches)


@functools.cache
def memory_checked() -> None:
    """Record that the memory check has had something to check."""
    _emit("memory_checked")


def memory_fault(title: str, excerpt: str, rank: int, files: list[str]) -> None:
    _emit("memory_fault", title=title, excerpt=excerpt, rank=rank, files=files)


def compiles_watched() -> None:
    """Record that a worker has warmed up, and reports each kernel that it compiles from now on."""
    _emit("compiles_watched")


@functools.cache
def compiled_late(kernel: str, during: str) -> None:
    """Record that `kernel` was compiled during `capture` or `serving`."""
    _emit("compiled_late", kernel=kernel, during=during)


def environment_set(variables: dict[str, str]) -> None:
    """Record variables that were set from inside the process, so that the result shows them."""
    _emit("environment", variables=variables)


def untestable(reason: str) -> UntestableError:
    """Make the run or the running test untestable, even if vLLM swallows the error. Raise the result."""
    _emit("untestable_test" if TEST_VARIABLE in os.environ else "untestable", reason=reason)
    return UntestableError(reason)
