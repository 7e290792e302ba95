"""HIP graphs on a CPU. A capture records torch's ops and the launches of kernels, and a replay repeats them.

Python's own values stay as they were at capture. What was allocated during the capture lives as long as the
graph does, as in its private pool. All other memory is only borrowed, so its owner may free it.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from vrepro_backends.patching import Function

from ..config import config
from ..memory_check import ENABLED as CHECKS_MEMORY
from ..memory_check.faults import Place, fault, nearest_caller, summary
from . import streams
from .memory import address_of, borrowed, owner_of

_PYTHON_KERNELS = (
    DispatchKey.CPU,
    DispatchKey.CUDA,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeImplicitAutograd,
)
_READ_BY_THE_HOST = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
_pools = itertools.count(1)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _marks(tensor: torch.Tensor) -> dict[str, Any]:
    return vars(tensor.untyped_storage())


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    """All tensors are the host's here. Those that a kernel has touched count, and all that hold values."""
    marks = _marks(tensor)
    holds_values = tensor.is_floating_point() and tensor.dim() > 0
    return "is_page_locked" not in marks and ("on_gpu" in marks or holds_values)


def _waits_for_values(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it gives the host a value on the GPU, or a tensor whose size depends on one."""
    if op.overloadpacket.__name__ in _READ_BY_THE_HOST:
        return any(map(_is_on_gpu, _tensors(args)))
    if torch.Tag.dynamic_output_shape not in op.tags or kwargs.get("output_size") is not None:
        return False
    if op.overloadpacket is torch.ops.aten.index:
        return any(index.dtype is torch.bool and _is_on_gpu(index) for index in _tensors(args[1]))
    return op.overloadpacket is not torch.ops.aten.one_hot and any(map(_is_on_gpu, _tensors(args)))


@dataclass(frozen=True)
class _Loan:
    """Memory that a graph uses, and does not own."""

    storage: weakref.ref
    address: int
    what: str
    user: Place | None

    def check(self) -> None:
        storage = self.storage()
        if storage is None or address_of(storage) != self.address or "is_freed" in vars(storage):
            raise fault(
                "A graph is replayed on memory that was freed after its capture",
                [f"The graph holds the address of a {self.what} tensor, first used at {self.user}."],
            )


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self.reset()

    def reset(self) -> None:
        self._nodes: list[tuple[Function, Any, dict[str, Any], list[torch.Tensor]]] = []
        self._own: dict[int, torch.UntypedStorage] = {}
        self._loans: dict[int, _Loan] = {}
        self._pool = graph_pool_handle()

    def pool(self) -> tuple[int, int]:
        return self._pool

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        if streams.current_stream() is streams.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool = pool or self._pool
        streams.set_graph_being_captured(self)
        if not _ops.depth:
            _modes.enter_context(_ops)

    def capture_end(self) -> None:
        """A breakable graph ends inside an op, and the next begins there, so the recorder stays meanwhile."""
        streams.set_graph_being_captured(None)
        if not _ops.depth:
            _modes.close()

    def replay(self) -> None:
        for loan in self._loans.values():
            loan.check()
        with torch.inference_mode():
            for function, args, kwargs, results in self._nodes:
                made = function(*args, **kwargs)
                for work in tree_leaves(made) if getattr(function, "namespace", None) == "c10d" else ():
                    if isinstance(work, torch.ScriptObject):
                        torch.distributed.Work.unbox(work).wait()
                for place, tensor in zip(results, _tensors(made), strict=True):
                    if address_of(place.untyped_storage()) != address_of(tensor.untyped_storage()):
                        place.copy_(tensor)

    def _hold(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as the graph keeps it: with its shape of now, and not keeping another's memory alive."""
        storage = tensor.untyped_storage()
        owner, address = owner_of(storage), address_of(storage)
        if address in self._own or not (CHECKS_MEMORY and tensor.numel() and _is_on_gpu(tensor)):
            return tensor.detach()
        if address not in self._loans:
            self._loans[address] = _Loan(owner, address, summary(tensor), nearest_caller())
        return borrowed(tensor)

    def add(
        self, function: Function, args: Any, kwargs: dict[str, Any], result: Any, *, writes: bool
    ) -> None:
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        given = {address_of(tensor.untyped_storage()) for tensor in inputs}
        made = [tensor for tensor in outputs if address_of(tensor.untyped_storage()) not in given]
        is_on_gpu = any(map(_is_on_gpu, inputs))
        if is_on_gpu and (made or writes) and streams.current_stream() is streams.default_stream():
            raise streams.hip_error(
                "operation would make the legacy stream depend on a capturing blocking stream"
            )
        for tensor in made:
            self.own(tensor)
            _marks(tensor).update({"on_gpu": True} if is_on_gpu else {})
        if made or writes:  # Else it gave a view.
            args, kwargs, outputs = tree_map_only(torch.Tensor, self._hold, (args, kwargs, outputs))
            self._nodes.append((function, args, kwargs, outputs))

    def own(self, tensor: torch.Tensor) -> None:
        self._own[address_of(tensor.untyped_storage())] = tensor.untyped_storage()


class _Ops(TorchDispatchMode):
    depth = 0
    """How many ops that are written in Python are under way."""

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, graph = kwargs or {}, streams.graph_being_captured()
        if not graph:
            return op(*args, **kwargs)
        if op.namespace not in ("aten", "prim", "c10d"):
            return self._step_into(op, args, kwargs)
        if _waits_for_values(op, args, kwargs):
            streams.wait_on_host()
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        if "empty" in name or name == "lift_fresh":
            graph.own(result)
        elif torch.Tag.inplace_view not in op.tags:
            graph.add(op, args, kwargs, result, writes=op._schema.is_mutable or op.namespace == "c10d")
        return result

    def _step_into(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Such an op is no kernel: only what it launches is replayed."""
        if not (key := next(filter(op.has_kernel_for_dispatch_key, _PYTHON_KERNELS), None)):
            return op(*args, **kwargs)
        self.depth += 1
        try:
            with self:
                return op._op_dk(key, *args, **kwargs)
        finally:
            self.depth -= 1


def is_captured(tensor: torch.Tensor) -> bool:
    return streams.is_current_stream_capturing()


def read_by_host(read: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """For the ways to a tensor's values that, on a CPU, never reach torch's dispatcher."""
    if streams.is_current_stream_capturing() and _is_on_gpu(tensor):
        streams.wait_on_host()
    return read(tensor, *args, **kwargs)


_ops, _modes = _Ops(), contextlib.ExitStack()


def launch(kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call what stands for one kernel. A graph records the call, and nothing of how a CPU computes it."""
    if not (graph := streams.graph_being_captured()):
        return kernel(*args, **kwargs)
    streams.set_graph_being_captured(None)
    try:
        with _disable_current_modes():
            result = kernel(*args, **kwargs)
            graph.add(kernel, args, kwargs, result, writes=True)
            return result
    finally:
        streams.set_graph_being_captured(graph)


def as_kernel(function: Function) -> Function:
    return functools.wraps(function)(lambda *args, **kwargs: launch(function, *args, **kwargs))


def note_on_gpu(arguments: Any) -> None:
    """For the arguments of a kernel that only takes the GPU's memory."""
    for tensor in _tensors(arguments) if config().graphs else ():
        _marks(tensor)["on_gpu"] = True


@contextlib.contextmanager
def graph(cuda_graph: CUDAGraph, pool: Any = None, stream: Any = None, **options: Any) -> Iterator[None]:
    with streams.stream(stream or streams.Stream()):
        cuda_graph.capture_begin(pool)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def graph_pool_handle() -> tuple[int, int]:
    return 1, next(_pools)
