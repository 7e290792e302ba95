"""Tensors that say they are on the GPU. Each is a CPU tensor, whose storage carries marks."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey

from vrepro_backends.emulation import steps
from vrepro_backends.emulation.device import streams
from vrepro_backends.emulation.device.memory import charge, untouched_pages
from vrepro_backends.patching import Function

GPU, HOST, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
INDEX_TYPES = frozenset({torch.bool, torch.int16, torch.int32, torch.int64, torch.uint32, torch.uint64})
_MAPPED_FROM_BYTES = 64 << 10
_COUNTED_FROM_BYTES = 16 << 10
_ON_GPU = {"device": GPU, "is_cuda": True, "is_cpu": False}
_KERNELS = (
    DispatchKey.CUDA,
    DispatchKey.CPU,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeImplicitAutograd,
)

real_device = vars(torch._C.TensorBase)["device"].__get__


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif isinstance(value, dict):
            yield from tensors_in(value.values())


def mapped(value: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        members = [mapped(member, kind, change) for member in value]
        return getattr(value, "_make", type(value))(members)
    if isinstance(value, dict):
        return {name: mapped(member, kind, change) for name, member in value.items()}
    return value


def marks(tensor: torch.Tensor) -> dict[str, Any]:
    return vars(tensor.untyped_storage())


@functools.cache
def python_kernel(op: torch._ops.OpOverload) -> DispatchKey | None:
    """The key under which a custom op's own code is registered."""
    return next(filter(op.has_kernel_for_dispatch_key, _KERNELS), None)


def is_on_gpu(tensor: Any) -> bool:
    """False for the tensors of Dynamo and of the meta device, which have no memory."""
    is_plain = not tensor._python_dispatch and real_device(tensor) == HOST
    return is_plain and torch._C._has_storage(tensor) and "on_gpu" in marks(tensor)


def put_on_gpu(tensor: torch.Tensor) -> None:
    if "on_gpu" in (found := marks(tensor)):
        return
    found["on_gpu"] = True
    if streams.graph_being_captured():  # A graph keeps it, where a GPU would use the pool's memory again.
        found["in_pool"] = True
    elif tensor.untyped_storage().nbytes() >= _COUNTED_FROM_BYTES:
        charge(tensor.untyped_storage())
    if steps.is_loading or steps.is_making_cache:
        found["is_weight" if steps.is_loading else "is_cache"] = True


def mark_unknown(tensor: torch.Tensor) -> None:
    """A skipped kernel should have written it."""
    marks(tensor)["is_unknown"] = True


def mark_known(tensor: torch.Tensor) -> None:
    marks(tensor).pop("is_unknown", None)


def shuffling_once(shuffle: Function, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A miniature shows a second shuffle by its wrong output. Here a mark does, which views share."""
    if "is_shuffled" in marks(x):
        raise AssertionError("A weight that is shuffled twice gives wrong output")
    marks(shuffled := shuffle(x, *args, **kwargs))["is_shuffled"] = True
    return shuffled


def is_unknown(tensor: torch.Tensor) -> bool:
    return "is_unknown" in marks(tensor)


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


def on_the_gpu(usual: Any) -> property:
    answer = _ON_GPU[usual.__name__]
    return property(lambda tensor: answer if is_on_gpu(tensor) else usual.__get__(tensor))


def to(usual: Function, tensor: torch.Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> torch.Tensor:
    if not is_on_gpu(tensor):
        return usual(tensor, *args, copy=copy, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    if device is None or device.type == "cuda":
        return usual(tensor, dtype=dtype or tensor.dtype, copy=copy, memory_format=layout)
    if device.type == "meta":
        return usual(tensor, *args, **kwargs)
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=HOST).copy_(tensor, non_blocking)


def cpu(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    return tensor.to(HOST, **options)


def cuda(tensor: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    return tensor.to(GPU)


def allow_cuda() -> None:
    """Lets `device="cuda"` get as far as torch's dispatcher. Fake tensors do the same."""
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
