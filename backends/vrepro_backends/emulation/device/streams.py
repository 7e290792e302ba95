"""Streams and events. Work is done when its call returns, so nothing is ever pending and no wait blocks."""

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..config import config
from . import work

DEVICE = torch.device("cuda", 0) if config().mode == "dry" else torch.device("cpu")
_numbers = itertools.count()
_streams: weakref.WeakValueDictionary[int, "Stream"] = weakref.WeakValueDictionary()


class Event:
    device = DEVICE

    def __init__(self, *args: Any, enable_timing: bool = False, **kwargs: Any) -> None:
        self._is_timed = enable_timing or True in args[:1]
        self._recorded_at: float | None = None

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        """In milliseconds of the host's clock."""
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end._recorded_at - self._recorded_at)

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        wait_on_host()


class Stream:
    device, device_index, device_type = DEVICE, 0, 1  # torch's number for `cuda`

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.priority = priority
        self.stream_id = self.cuda_stream = self.native_handle = next(_numbers)
        self._before: list[Stream] = []
        _streams[self.stream_id] = self

    def __enter__(self) -> "Stream":
        self._before.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        set_stream(self._before.pop())

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def synchronize(self) -> None:
        wait_on_host()


class _Thread(threading.local):
    stream = Stream()  # the default one, whose handle is 0
    graph: Any = None  # the one that is being captured
    is_inside_kernel = False


_thread = _Thread()


def default_stream(device: Any = None) -> Stream:
    return _Thread.stream


def current_stream(device: Any = None) -> Stream:
    return _thread.stream


def set_stream(stream: Stream) -> None:
    _thread.stream = stream


def _set_stream_by_id(stream_id: int, device_index: int, device_type: int) -> None:
    """It lies under `torch.cuda.set_stream`, which vLLM wraps to keep track of the current stream."""
    set_stream(_streams[stream_id])


@contextlib.contextmanager
def stream(stream: Any) -> Iterator[None]:
    before: Any = current_stream()
    torch.cuda.set_stream(stream or before)
    try:
        yield
    finally:
        torch.cuda.set_stream(before)


def set_graph_being_captured(graph: Any) -> None:
    _thread.graph = graph


def graph_being_captured() -> Any:
    return _thread.graph


def graph_being_recorded() -> Any:
    """A graph records a kernel's launch, and nothing of what its stand-in does."""
    return None if _thread.is_inside_kernel else _thread.graph


@contextlib.contextmanager
def inside_kernel() -> Iterator[None]:
    _thread.is_inside_kernel = True
    try:
        yield
    finally:
        _thread.is_inside_kernel = False


def is_current_stream_capturing() -> bool:
    return graph_being_recorded() is not None


def hip_error(words: str) -> Exception:
    return torch.AcceleratorError(f"HIP error: {words}")


def wait_on_host(op: str = "synchronize") -> None:
    work.count(op, host_syncs=1)
    if is_current_stream_capturing():
        raise hip_error("operation not permitted when stream is capturing")


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    pass
