"""Where tensors lie. On a CPU, one asked for on `cuda` is made on the host. Pinned ones are marked."""

import contextlib
import linecache
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._device import _device_constructors

from vrepro_backends import events
from vrepro_backends.patching import Function

from .. import inventions, patches
from ..config import config
from ..inventions import caller, module_of

HOST = torch.device("cpu")
# The sizes of the ranges of host memory that were pinned through the runtime, by address.
registered: dict[int, int] = {}
_ASSERTS_GPU = re.compile(r"\s*(assert |and )?not [\w.]+\.is_cpu\b")
_watchers = 0

# torch lists, once, the functions that `with torch.device(...)` applies to. It must list its own.
_device_constructors()


def use_gpu() -> None:
    """From now on this process works on the GPU, so `cuda` is where its tensors are."""
    inventions.is_gpu_in_use = True
    patches.install(patches.Stage.DEVICE)


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """A probe that looks for stray tensors must see each device as it was asked for."""
    global _watchers
    _watchers += 1
    try:
        yield
    finally:
        _watchers -= 1


def _is_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _located(device: Any) -> Any:
    """Until a script uses the GPU its inputs are on the host, so a `cuda` that vLLM hard-codes is a bug."""
    if not _is_gpu(device):
        return device
    if not inventions.is_gpu_in_use:
        asker = caller()
        if module_of(asker).startswith("vllm.") and any(map(_names_gpu, asker.f_code.co_consts)):
            return device
        events.unchecked(
            "Tensors for `cuda` were made on the CPU, so a tensor on the wrong device went unseen."
        )
        use_gpu()
    return HOST


def _names_gpu(constant: object) -> bool:
    return isinstance(constant, str) and constant.partition(":")[0] == "cuda"


def allocate(make: Function, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    if "device" in kwargs and config().mode == "cpu" and not _watchers:
        kwargs["device"] = _located(kwargs["device"])
    if not kwargs.pop("pin_memory", False):
        return make(*args, **kwargs)
    return mark_pinned(make(*args, **kwargs))


def to(move: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A move to the GPU copies, as it does from a real host."""
    if args and _is_gpu(args[0]):
        return move(tensor, _located(args[0]), *args[1:3], **kwargs | {"copy": True})
    if _is_gpu(kwargs.get("device")):
        kwargs |= {"device": _located(kwargs["device"]), "copy": True}
    return move(tensor, *args, **kwargs)


def cuda(move: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return tensor.to("cuda")


def by_default(initialize: Function, context: Any, device: Any) -> None:
    initialize(context, _located(device))


def is_cuda(usual: Any) -> property:
    def as_asked(tensor: torch.Tensor) -> bool:
        is_theirs = module_of(sys._getframe(1)).startswith(("vllm.", "test", "__main__"))
        return tensor.is_cpu if is_theirs else usual.__get__(tensor)

    return property(as_asked)


def is_cpu(usual: Any) -> property:
    """The host's tensors and the GPU's lie together, so only the question says which of them vLLM has."""

    def as_asked(tensor: torch.Tensor) -> bool:
        frame = sys._getframe(1)
        if module_of(frame).startswith("vllm."):
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            return usual.__get__(tensor) and not _ASSERTS_GPU.match(line)
        return usual.__get__(tensor)

    return property(as_asked)


def on_the_host(generator: type) -> type:
    class Kind(type(generator)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, generator)

        def __call__(cls, device: Any = None) -> Any:
            return generator()

    return Kind("Generator", (generator,), {})


def mark_pinned(tensor: torch.Tensor) -> torch.Tensor:
    vars(tensor.untyped_storage())["is_page_locked"] = True
    return tensor


def is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    address = torch._C.TensorBase.data_ptr(tensor)
    is_registered = any(start <= address < start + size for start, size in registered.items())
    return is_registered or "is_page_locked" in vars(tensor.untyped_storage())


def pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    return tensor if is_pinned(tensor) else mark_pinned(tensor.clone())
