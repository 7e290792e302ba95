"""Triton's launch code runs against a described driver. Index kernels are interpreted, others skipped."""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.emulation.config import config, described_gpu
from vrepro_backends.emulation.device import graphs
from vrepro_backends.emulation.device.properties import WAVE

from .tensors import GPU, INDEX_TYPES, mark_unknown, tensors_in

_MOST_PROGRAMS_IN_LAYERS = 4096
# Their kernels take logits, and give the tokens and counts that the next step is built from.
_SAMPLING = ("vllm.v1.worker.", "vllm.v1.sample.", "vllm.v1.spec_decode.")

_launched_in_step: set[int] | None = None  # None outside the steps that serve requests


@contextlib.contextmanager
def serving_step() -> Iterator[None]:
    global _launched_in_step
    _launched_in_step = set()
    try:
        yield
    finally:
        _launched_in_step = None


def _device_properties(device: Any = None) -> dict[str, Any]:
    gpu = described_gpu()
    return {
        "arch": gpu.architecture,
        "max_shared_mem": gpu.shared_memory_bytes,
        "multiprocessor_count": gpu.compute_units,
        "warpSize": WAVE,
    }


def described_driver() -> SimpleNamespace:
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("hip", described_gpu().architecture, WAVE)
    return SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
        get_active_torch_device=lambda: GPU,
        get_device_interface=lambda: torch.cuda,
        get_benchmarker=lambda: None,
        utils=SimpleNamespace(get_device_properties=_device_properties),
    )


def _is_in_layers() -> bool:
    return getattr(sys.modules.get("vllm.forward_context"), "_forward_context", None) is not None


def _is_worth_interpreting(
    kernel: Any, grid: tuple[int, ...], moves_values: bool, is_in_layers: bool
) -> bool:
    if kernel.is_gluon():
        return False
    if moves_values:
        return (
            _launched_in_step is not None and kernel.fn.__module__.startswith(_SAMPLING) and not is_in_layers
        )
    if not is_in_layers:
        return True
    # Every layer repeats the same index arithmetic, and only skipped kernels read its results.
    if (
        _launched_in_step is None
        or id(kernel) in _launched_in_step
        or math.prod(grid) > _MOST_PROGRAMS_IN_LAYERS
    ):
        return False
    _launched_in_step.add(id(kernel))
    return True


class _Launcher:
    """In the place of a compiled kernel."""

    function = packed_metadata = None
    n_regs = n_spills = 0

    def __init__(self, kernel: Any, metadata: Any) -> None:
        self._kernel, self.metadata, self.name = kernel, metadata, kernel.fn.__name__

    def launch_metadata(self, *args: Any) -> None:
        pass

    def run(self, *launch: Any) -> None:
        """Triton gives the grid, six values for the driver, and then the kernel's arguments."""
        self._launch(launch[:3], launch[9:])

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *args, stream=None: self._launch(grid, args)

    def _launch(self, grid: tuple[int, ...], args: tuple[Any, ...]) -> None:
        graphs.as_kernel(self._run_grid, self.name)(grid, args, _is_in_layers())

    def _run_grid(self, grid: tuple[int, ...], args: tuple[Any, ...], is_in_layers: bool) -> None:
        from vrepro_backends.emulation.interpreter import launch

        given = list(
            tensors_in(
                getattr(argument, "base", None)
                if not isinstance(argument, torch.Tensor | tuple)
                else argument
                for argument in args
            )
        )
        values = [tensor for tensor in given if tensor.dtype not in INDEX_TYPES]
        if _is_worth_interpreting(self._kernel, grid, bool(values), is_in_layers):
            with torch.utils._python_dispatch._disable_current_modes():
                launch.run(self._kernel, *args, grid=grid, warmup=False)
            return
        events.skipped("triton", self.name)
        for name, argument in zip(inspect.signature(self._kernel.fn).parameters, args, strict=True):
            if isinstance(argument, torch.Tensor) and (argument.dtype not in INDEX_TYPES or "out" in name):
                mark_unknown(argument)


def _require_room(metadata: Any) -> None:
    """As Triton does when it loads a kernel."""
    from triton.runtime.errors import OutOfResources

    if metadata.shared > (limit := described_gpu().shared_memory_bytes):
        raise OutOfResources(metadata.shared, limit, "shared memory")


def compiled_by_hand(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    _require_room(kernel.metadata)
    events.skipped("triton", kernel.name)
    return lambda *args, stream=None: None


def without_loading(
    compile_kernel: Callable[..., Any], kernel: Any, key: Any, signature: Any, device: int, *args: Any
) -> _Launcher:
    metadata = SimpleNamespace(shared=0)
    if config().compile:
        metadata = compile_kernel(kernel, key, signature, device, *args).metadata
        del kernel.device_caches[device][0][key]
        _require_room(metadata)
    launcher = kernel.device_caches[device][0][key] = _Launcher(kernel, metadata)
    return launcher
