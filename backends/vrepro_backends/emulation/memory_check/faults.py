"""How a finding of the memory check reaches the result."""

import inspect
import linecache
import re
import sys
import textwrap
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import torch

from vrepro_backends import events

_GO_BETWEENS = (
    "vrepro_backends.emulation.",
    "vrepro_backends.patching",
    "triton.",
    "torch.",
    "contextlib",
    "functools",
    "threading",
)
_CALLERS_SHOWN = 3
_LONGEST_SOURCE = 160
_CAVEAT = "vrepro's memory check found this on a CPU. A GPU may or may not fault here."


class MemoryCheckError(RuntimeError):
    """Raised in place of the access, which never happens."""


def summary(tensor: torch.Tensor) -> str:
    return f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"


def package_path(filename: str) -> str:
    """As in `vllm/v1/worker/gpu/block_table.py`, wherever the build lies."""
    match = re.match(r".*/((?:vllm|aiter|vrepro_backends|(?<=-packages/)transformers)/.*)", filename)
    return match[1] if match else filename


class Place(NamedTuple):
    file: str
    line: int
    function: str
    source: str

    @classmethod
    def of(cls, frame: FrameType) -> "Place":
        code, position = frame.f_code, inspect.getframeinfo(frame, context=0).positions
        last_line = (position and position.end_lineno) or frame.f_lineno
        source = "".join(linecache.getlines(code.co_filename)[frame.f_lineno - 1 : last_line])
        shown = textwrap.shorten(source, _LONGEST_SOURCE, placeholder=" …")
        return cls(package_path(code.co_filename), frame.f_lineno, code.co_name, shown)

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}: {self.source}"


def _places(launcher: object) -> tuple[list[Place], list[Place]]:
    """The build's frames inside and outside the function whose code is `launcher`, innermost first."""
    inside: list[Place] = []
    outside: list[Place] = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is launcher:
            inside, outside = outside, []
        elif not frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS):
            outside.append(Place.of(frame))
    return inside, outside


def fault(title: str, details: Sequence[str], launcher: object = None) -> MemoryCheckError:
    """Fail the run, even if vLLM swallows the error. Use as `raise fault(...)`.

    The signature is made from `title`, so that holds no size and no index.
    """
    in_kernel, callers = _places(launcher)
    callers = callers[:_CALLERS_SHOWN]
    excerpt = "\n".join(
        [
            *details,
            *(f"At {place}" for place in in_kernel),
            *(f"Called from {place}" for place in callers),
            _CAVEAT,
        ]
    )
    files = dict.fromkeys(place.file for place in (*in_kernel, *callers))
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    events.memory_fault(title, excerpt, rank, list(files))
    return MemoryCheckError(f"{title}\n{excerpt}")
