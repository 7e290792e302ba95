"""Which kernels a model uses, by job, from the objects that its layers hold. A log's wording would change."""

import functools
from collections.abc import Iterator
from types import FrameType
from typing import Any, cast

import torch

from vrepro_backends import events

from . import steps
from .device import streams
from .inventions import module_of

# The job of an object, by the name of a class that it derives from. Releases have renamed some of them.
_JOBS = {
    "AttentionImplBase": "attention",
    "AttentionImpl": "attention",
    "MLAPrefillBackend": "attention prefill",
    "SparseAttnIndexer": "indexer",
    "FusedMoEMethodBase": "experts",
    "FusedMoEExperts": "experts",
    "FusedMoERouter": "routing",
    "LinearMethodBase": "linear",
    "RMSNorm": "norm",
}
_HOLDERS = ("impl", "prefill_backend", "quant_method", "router")
_KERNEL_SUFFIXES = ("Kernel", "Experts", "Scheme")
_DEPTH = 4


@functools.cache
def job_of(kind: type) -> str | None:
    return next((_JOBS[base.__name__] for base in kind.__mro__ if base.__name__ in _JOBS), None)


def _is_kernel(part: object) -> bool:
    return any(base.__name__.endswith(_KERNEL_SUFFIXES) for base in type(part).__mro__)


def _kernels_inside(part: object, depth: int) -> Iterator[object]:
    for member in getattr(part, "__dict__", {}).values():
        is_part = type(member).__module__.startswith("vllm.model_executor.") and not isinstance(
            member, torch.nn.Module
        )
        if depth and is_part:
            inner = list(_kernels_inside(member, depth - 1))
            yield from inner or ([member] if _is_kernel(member) else [])


def record_layers(model: torch.nn.Module) -> None:
    for layer in model.modules():
        for part in (getattr(layer, name, None) for name in _HOLDERS):
            if job := job_of(cast(type, type(part))):
                # Quark and compressed-tensors keep a linear layer's kernel in a scheme beside its method.
                scheme: Any = getattr(layer, "scheme", None)
                kernels = [*_kernels_inside(part, _DEPTH), *_kernels_inside(scheme, _DEPTH)]
                for kernel in kernels if kernels and job in ("linear", "experts") else [part]:
                    events.kernel_chosen(job, type(kernel).__name__)


def record_call(name: str, frame: FrameType | None) -> None:
    """The job of a kernel is that of the innermost object that is at work on it."""
    while frame and (steps.is_serving or streams.graph_being_captured()):
        is_method = frame.f_code.co_varnames[:1] == ("self",) and not module_of(frame).startswith("torch.")
        if is_method and (job := job_of(cast(type, type(frame.f_locals.get("self"))))):
            events.kernel_chosen(job, name)
            return
        frame = frame.f_back
