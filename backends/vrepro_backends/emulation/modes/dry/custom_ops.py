"""Ops outside torch's own namespaces: vLLM's Python ops run, and compiled ones only give their shapes."""

import functools
from types import FrameType
from typing import Any

from torch._C import DispatchKey
from torch._ops import OpOverload

from vrepro_backends import events
from vrepro_backends.emulation.device import graphs, streams
from vrepro_backends.emulation.rows import Support
from vrepro_backends.emulation.vllm_ops import library, views

from . import tensors
from .operations import DryOperations, hollow, shapes_of, written_by
from .tensors import tensors_in


class _LeftToFake(BaseException):
    """It passes through vLLM's code, which must not catch it."""


def leave_to_fake(caller: FrameType) -> None:
    """If `caller` is an op that wraps a kernel, end it here with the result of its fake implementation.

    A deeper caller returns: the op around it is a larger one, whose other Python must not be left out.
    """
    frame = caller.f_back
    while frame and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    if frame and frame.f_code is run_custom_op.__code__:
        op = frame.f_locals["op"]
        if op._schema.returns and _has_fake(op):
            raise _LeftToFake


def _by_fake(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = list(tensors_in((args, tuple(kwargs.values()))))
    result = hollow(shapes_of(op, args, kwargs), inputs) if op._schema.returns else None
    for tensor in tensors_in([result]):
        tensors.put_on_gpu(tensor)
    for tensor in (*tensors_in([result]), *written_by(op, args, kwargs)):
        tensors.mark_unknown(tensor)
    return result


def _has_fake(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(DispatchKey.Meta)


def _run_native(mode: DryOperations, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    name = op.overloadpacket.__name__
    events.skipped("compiled_op", name)
    if row := library.ROWS.get(name):
        with mode.entered():
            result = row.shapes(*args, **kwargs)
        if op._schema.returns and (row.shape or row.support is Support.SHAPES):
            return result
    if op._schema.returns and not _has_fake(op):
        raise events.untestable(f"A dry run does not know what vLLM's compiled op {op.name()} returns.")
    return _by_fake(op, args, kwargs)


def run_custom_op(mode: DryOperations, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    name, graph = op.overloadpacket.__name__, streams.graph_being_recorded()
    if graph and op._schema.name in graphs.splitting_ops:
        return graph.add_splitting_op(op, args, kwargs, lambda: run_custom_op(mode, op, args, kwargs))
    if op.namespace in library.libraries:
        run = functools.partial(_run_native, mode, op)
        return (run if hasattr(views, name) else graphs.as_kernel(run, name))(*args, **kwargs)
    key = tensors.python_kernel(op)
    if key is None or any(tensor.is_meta for tensor in tensors_in(args)):
        return op(*args, **kwargs)
    try:
        with mode:
            return op._op_dk(key, *args, **kwargs)
    except _LeftToFake:
        return graphs.as_kernel(lambda *args, **kwargs: _by_fake(op, args, kwargs), name)(*args, **kwargs)
