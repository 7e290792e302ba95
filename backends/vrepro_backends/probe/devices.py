"""Where a probe's tensors belong, and which ones vLLM puts elsewhere."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vrepro_backends.emulation.device import placement


@dataclass(frozen=True)
class Stray:
    device: str  # as it was asked for
    function: str  # the one in vLLM that asked


_GO_BETWEENS = ("torch.", "vrepro_backends.probe.", "vrepro_backends.emulation.", "vrepro_backends.patching")
_watchers: list[list[Stray]] = []


def device() -> torch.device:
    """The first GPU, or the CPU where the run has none."""
    from vllm.platforms import current_platform

    kind = current_platform.device_type
    return torch.device(kind) if kind == "cpu" else torch.device(kind, 0)


def _asking_function() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS):
        frame = frame.f_back
    return frame.f_code.co_name


class _Strays(TorchFunctionMode):
    def __init__(self, home: torch.device) -> None:
        super().__init__()
        self.home = home

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        # A bare "cuda" is a stray on a GPU too: it means the current one, wherever the inputs are.
        if (asked := str(kwargs.get("device"))).startswith("cuda") and asked != str(self.home):
            for strays in _watchers:
                strays.append(Stray(asked, _asking_function()))
            kwargs["device"] = self.home
        return function(*args, **kwargs)


@contextlib.contextmanager
def stray_tensors() -> Iterator[list[Stray]]:
    """Lists tensors asked for on a `cuda` device that is not `device()`, and makes them there instead.

    It cannot see inside a `torch.ops` op: call the Python function that implements it.
    """
    strays: list[Stray] = []
    _watchers.append(strays)
    try:
        with _Strays(device()), placement.watched():
            yield strays
    finally:
        _watchers.pop()
