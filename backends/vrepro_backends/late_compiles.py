"""Reports Triton kernels that are compiled inside a graph capture, or once the worker has warmed up.

vLLM's own monitor starts only after capture, and not at all with its JIT warm-up off.
"""

import functools
import sys
from types import ModuleType
from typing import Any

from vrepro_backends import events


def _is_capturing() -> bool:
    import torch

    # Between the segments of a breakable graph no stream captures, but the capture is still open.
    breakable = sys.modules.get("vllm.compilation.breakable_cudagraph")
    is_open = breakable is not None and breakable.BreakableCUDAGraphCapture.is_active()
    return is_open or torch.cuda.is_current_stream_capturing()


class Watch:
    """Triton's hook. It fires once for each variant of a kernel, whether or not the disk cache has it."""

    def __init__(self, next_hook: Any = None) -> None:
        self.is_serving = False
        self._next_hook = next_hook

    def __call__(self, *, fn: Any, **details: Any) -> Any:
        if self.is_serving or _is_capturing():
            events.compiled_late(f"{fn.module}.{fn.name}", "serving" if self.is_serving else "capture")
        return self._next_hook(fn=fn, **details) if self._next_hook else None


@functools.cache  # the described GPU and the bundled backend both ask for it
def watch(gpu_worker: ModuleType) -> None:
    """A worker on a CPU replaces the method that is wrapped here, so there nothing is measured."""
    warm_up = gpu_worker.Worker.compile_or_warm_up_model

    @functools.wraps(warm_up)
    def watched(*args: Any, **kwargs: Any) -> Any:
        from triton import knobs

        hook = knobs.runtime.jit_post_compile_hook = Watch(knobs.runtime.jit_post_compile_hook)
        result = warm_up(*args, **kwargs)
        hook.is_serving = True
        events.compiles_watched()
        return result

    gpu_worker.Worker.compile_or_warm_up_model = watched
