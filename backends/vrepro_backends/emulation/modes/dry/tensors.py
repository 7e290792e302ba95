"""Tensors that say they are on the GPU. Each is a CPU tensor, whose storage carries a mark."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vrepro_backends.emulation.ledger import ledger, untouched_pages
from vrepro_backends.patching import PatchSet

GPU, HOST, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
_MAPPED_FROM_BYTES = 64 << 10
_COUNTED_FROM_BYTES = 16 << 10
_REASON = "a tensor on the described GPU must say so, although it lies in the host's memory."

PATCHES = PatchSet()
real_device = torch._C.TensorBase.device.__get__


def is_plain(tensor: torch.Tensor) -> bool:
    """False for the tensors of Dynamo and of the meta device, which have no memory."""
    return not tensor._python_dispatch and real_device(tensor) == HOST


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and torch._C._has_storage(tensor) and "on_gpu" in vars(tensor.untyped_storage())


def put_on_gpu(tensor: torch.Tensor) -> None:
    storage = tensor.untyped_storage()
    if "on_gpu" not in vars(storage):
        if (size := storage.nbytes()) >= _COUNTED_FROM_BYTES:
            ledger.charge(size)
            weakref.finalize(storage, ledger.release, size)
        storage.on_gpu = True


def zeros(shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype) -> torch.Tensor:
    """On the host, and by default contiguous. A large one costs only the pages that are written."""
    items = math.prod(shape)
    if items and strides:
        items = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (size := items * dtype.itemsize) >= _MAPPED_FROM_BYTES:
        storage = untouched_pages(size, huge=False)
    else:
        storage = torch.zeros(size, dtype=torch.uint8, device=HOST).untyped_storage()
    return torch.empty(0, dtype=dtype, device=HOST).set_(storage, 0, shape, strides or ())


def _unless_on_gpu(answer: object) -> Callable[[Any], property]:
    return lambda usual: property(lambda tensor: answer if is_on_gpu(tensor) else usual.__get__(tensor))


for _name, _answer in (("device", GPU), ("is_cuda", True), ("is_cpu", False)):
    PATCHES.wrap("torch", f"Tensor.{_name}", _REASON)(_unless_on_gpu(_answer))


@PATCHES.wrap("torch", "Tensor.to", _REASON)
def moving(usual: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def to(tensor: torch.Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> torch.Tensor:
        if not is_on_gpu(tensor):
            return usual(tensor, *args, copy=copy, **kwargs)
        if args and isinstance(args[0], torch.Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or device.type == "cuda":
            return usual(tensor, dtype=dtype or tensor.dtype, copy=copy, memory_format=layout)
        if device.type == "meta":
            return usual(tensor, *args, **kwargs)
        return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=HOST).copy_(tensor)

    return to


@PATCHES.replace("torch", "Tensor.cpu", _REASON)
def cpu(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    return tensor.to(HOST, **options)


@PATCHES.replace("torch", "Tensor.cuda", _REASON)
def cuda(tensor: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    return tensor.to(GPU)


@PATCHES.wrap("torch", "tensor", "pinning memory needs a driver.")
def never_pinned(usual: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return functools.wraps(usual)(lambda *args, pin_memory=False, **kwargs: usual(*args, **kwargs))


@PATCHES.wrap("torch", "Generator", "the random numbers that are computed come from the CPU.")
def on_the_host(usual: type) -> type:
    class Kind(type(usual)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, usual)

        def __call__(cls, device: Any = None) -> Any:
            return usual()

    return Kind("Generator", (usual,), {})


@PATCHES.replace("torch", "cuda._lazy_init", "there is no driver to start.")
def no_driver() -> None:
    pass


@PATCHES.replace("torch", "cuda.current_device", "the rank has one GPU.")
def current_device() -> int:
    return 0


@PATCHES.replace(
    "vllm.utils.platform_utils", "is_uva_available", "the described GPU reaches all of the host's memory."
)
def has_uva() -> bool:
    return True


PATCHES.replace("torch", "Tensor.is_pinned", _REASON)(lambda tensor, device=None: not is_on_gpu(tensor))


def allow_cuda() -> None:
    """Lets `device="cuda"` get as far as torch's dispatcher. Fake tensors do the same."""
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
