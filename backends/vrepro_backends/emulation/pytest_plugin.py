"""A pytest plugin: for each test, which stand-ins it called, and whether its failure is the emulation's."""

import json
import os
import re
import traceback
from collections.abc import Generator
from pathlib import Path
from types import FrameType
from typing import Any

import pytest

from vrepro_backends import events

from . import blame, environment, inventions, rows
from .inventions import module_of

_COMPARES_DEVICES = re.compile(r"'cpu'.*'cuda|'cuda.*'cpu'|cpu != cuda|cuda:\d != cpu", re.DOTALL)
_WRAPPERS = ("vllm._aiter_ops", "vllm._custom_ops")
_EVENTS = Path(os.environ["VREPRO_EVENTS"])

# A test checks vLLM's own choice of kernels, which these would steer.
for _name in environment.KERNEL_CHOICES.keys() & environment.set_here:
    del os.environ[_name]


class Watch:
    """What the emulation did during one test."""

    def __init__(self) -> None:
        self.stand_ins: set[str] = set()
        self.has_vllm_between = False  # whether more than a wrapper lay between the test and a stand-in
        self.guess: str | None = None
        self.caches: set[Any] = set()
        self.start = _EVENTS.stat().st_size if _EVENTS.exists() else 0

    def on_row(self, row: rows.Row) -> None:
        self.stand_ins.add(f"aiter.{row.name}" if row.kind == "aiter" else row.name)
        callers = (module_of(frame) for frame, _ in traceback.walk_stack(None))
        self.has_vllm_between |= any(name.startswith("vllm.") and name not in _WRAPPERS for name in callers)

    def on_guess(self, what: str, frame: FrameType) -> None:
        """A cache that keeps the guess is cleared after the test, so that the next one shows its need too."""
        self.guess = self.guess or what
        for caller, _ in traceback.walk_stack(frame):
            if module_of(caller).startswith("vllm."):
                first, *others = caller.f_code.co_qualname.split(".")
                function = caller.f_globals.get(first)
                for name in others:
                    function = getattr(function, name, None)
                if hasattr(function, "cache_clear"):
                    self.caches.add(function)

    def lacked(self) -> str | None:
        """What any process of the test found missing, even if vLLM swallowed the error."""
        with _EVENTS.open("ab+") as file:
            file.seek(self.start)
            said = map(json.loads, file.read().split(b"\n")[:-1])
        return next((event["reason"] for event in said if event["event"] == "untestable_test"), None)

    def excuse(self, error: BaseException) -> str | None:
        if reason := blame.explain(error):
            return reason
        askers = [module_of(frame) for frame in blame.frames(error)]
        last = next(
            name for name in reversed(askers) if not name.startswith(("torch.", "numpy.", "_pytest."))
        )
        if not isinstance(error, AssertionError | pytest.fail.Exception) or last.startswith(
            ("vllm.", "vrepro_backends.")
        ):
            return None
        # The test's own check did not hold.
        if self.stand_ins and not self.has_vllm_between:
            return f"It tests the kernels {', '.join(sorted(self.stand_ins))}, and only their stand-ins ran."
        if self.guess:
            return f"It failed after a guess for {self.guess}, so vrepro cannot judge it."
        if _COMPARES_DEVICES.search(str(error)):
            return "It checks that a tensor is on `cuda`, which is the CPU here."
        return None


_watch = Watch()
rows.listeners.append(lambda row: _watch.on_row(row))
inventions.listeners.append(lambda what, frame: _watch.on_guess(what, frame))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: Any) -> Generator[None, Any, Any]:
    global _watch
    for function in _watch.caches:
        function.cache_clear()
    _watch, os.environ[events.TEST_VARIABLE] = Watch(), item.nodeid
    try:
        return (yield)
    finally:
        del os.environ[events.TEST_VARIABLE]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: Any) -> Generator[None, Any, Any]:
    report = yield
    reason = _watch.lacked()
    if report.failed and call.excinfo:
        reason = reason or _watch.excuse(call.excinfo.value)
    report.user_properties += [("stand_ins", sorted(_watch.stand_ins)), ("untestable", reason)]
    if _watch.stand_ins:
        events.unchecked("Some tests called stand-ins for kernels, and say nothing about the real ones.")
    return report
