"""Reports Triton kernels that are compiled inside a graph capture, or once the worker has warmed up.

vLLM's own monitor starts only after capture, and not at all with its JIT warm-up off.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from vrepro_backends import events
from vrepro_backends.patching import Patch


def _is_capturing() -> bool:
    import torch

    # Between the segments of a breakable graph no stream captures, but the capture is still open.
    breakable = sys.modules.get("vllm.compilation.breakable_cudagraph")
    is_open = breakable is not None and breakable.BreakableCUDAGraphCapture.is_active()
    return is_open or torch.cuda.is_current_stream_capturing()


def _name_of(source: Any) -> str:
    if not hasattr(source, "fn"):  # not compiled from Python
        return source.name
    function = source.fn.fn
    module = function.__module__.partition(".runtime.compile_tasks.")[0]  # Inductor's end in a hash
    return f"{module}.{function.__qualname__}"


class Watch:
    """Triton calls this once for each variant of a kernel, whether or not its disk cache has it."""

    def __init__(self, next_listener: Any = None) -> None:
        self.is_serving = False
        self._next_listener = next_listener

    def __call__(self, *, src: Any, **details: Any) -> None:
        if self.is_serving or _is_capturing():
            events.compiled_late(_name_of(src), "serving" if self.is_serving else "capture")
        if self._next_listener:
            self._next_listener(src=src, **details)


def watch(warm_up: Callable[..., Any]) -> Callable[..., Any]:
    """Where Triton is interpreted nothing is compiled, so nothing is measured."""

    @functools.wraps(warm_up)
    def watched(*args: Any, **kwargs: Any) -> Any:
        from triton import knobs

        if knobs.runtime.interpret:
            return warm_up(*args, **kwargs)
        listener = knobs.compilation.listener = Watch(knobs.compilation.listener)
        result = warm_up(*args, **kwargs)
        listener.is_serving = True
        events.compiles_watched()
        return result

    return watched


PATCH = Patch(
    "vllm.v1.worker.gpu_worker",
    "Worker.compile_or_warm_up_model",
    watch,
    "the result lists the kernels that were compiled late.",
)
