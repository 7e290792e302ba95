"""HIP graphs without a GPU. A capture records torch's ops and kernel launches, and a replay repeats them.

Python's own values stay as they were at capture. What was allocated during the capture lives as long as the
graph does, as in its private pool. All other memory is only borrowed, so its owner may free it.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from vrepro_backends.patching import Function

from .. import steps
from ..config import config
from ..memory_check import ENABLED as CHECKS_MEMORY
from ..memory_check.faults import fault, summary
from ..modes.dry.tensors import HOST, INDEX_TYPES, mapped, marks, python_kernel, tensors_in
from . import streams, work
from .memory import address_of, borrowed, owner_of

_IS_DRY = config().mode == "dry"
_READ_BY_THE_HOST = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
_pools = itertools.count(1)
splitting_ops: Collection[str] = ()
"""While a piecewise graph is captured: the ops between its pieces, whose Python runs at every replay."""


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    """Only a dry run knows. Otherwise tensors count that a kernel has touched, and all that hold values."""
    found = marks(tensor)
    holds_values = not _IS_DRY and tensor.is_floating_point() and tensor.dim() > 0
    return "is_page_locked" not in found and ("on_gpu" in found or holds_values)


def waits_for_values(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it gives the host a value on the GPU, or a tensor whose size depends on one."""
    if op.overloadpacket.__name__ in _READ_BY_THE_HOST:
        return any(map(_is_on_gpu, tensors_in(args)))
    if torch.Tag.dynamic_output_shape not in op.tags or kwargs.get("output_size") is not None:
        return False
    if op.overloadpacket is torch.ops.aten.index:
        return any(index.dtype is torch.bool and _is_on_gpu(index) for index in tensors_in(args[1]))
    return op.overloadpacket is not torch.ops.aten.one_hot and any(map(_is_on_gpu, tensors_in(args)))


class _Loan(NamedTuple):
    """Memory that a graph uses, and does not own."""

    storage: weakref.ref
    address: int
    what: str
    user: work.Site

    def check(self) -> None:
        storage = self.storage()
        if storage is None or address_of(storage) != self.address or "is_freed" in vars(storage):
            place = "{file}:{line}: {source}".format_map(self.user.as_fields())
            raise fault(
                "A graph is replayed on memory that was freed after its capture",
                [f"The graph holds the address of a {self.what} tensor, first used at {place}."],
            )


class _Node(NamedTuple):
    function: Function
    args: Any
    kwargs: dict[str, Any]
    results: list[torch.Tensor]
    is_eager: bool

    def run(self) -> None:
        with contextlib.nullcontext() if self.is_eager else work.counted_in(None):
            made = self.function(*self.args, **self.kwargs)
        with work.counted_in(None):
            for one in tree_leaves(made) if getattr(self.function, "namespace", None) == "c10d" else ():
                if isinstance(one, torch.ScriptObject):
                    torch.distributed.Work.unbox(one).wait()
            for place, tensor in zip(self.results, tensors_in([made]), strict=True):
                has_moved = address_of(place.untyped_storage()) != address_of(tensor.untyped_storage())
                if has_moved and (not _IS_DRY or place.dtype in INDEX_TYPES):
                    place.copy_(tensor)


def _soil(tensor: torch.Tensor) -> None:
    """Graphs share a pool, so memory that a replay does not write holds what another left there."""
    torch.empty(0, dtype=torch.uint8, device=HOST).set_(tensor.untyped_storage()).fill_(
        0xFF if tensor.is_floating_point() else 1 if tensor.dtype is torch.bool else 0x7F
    )


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self.reset()

    def reset(self) -> None:
        self._nodes: list[_Node] = []
        self._loans: dict[int, _Loan] = {}
        self._work = work.Tally()
        self._pool = graph_pool_handle()

    def pool(self) -> tuple[int, int]:
        return self._pool

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        if streams.current_stream() is streams.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool = pool or self._pool
        streams.set_graph_being_captured(self)
        if _IS_DRY:  # Its own dispatch mode records the ops.
            self._outer_work, work.tally = work.tally, self._work
        elif not _ops.depth:
            _modes.enter_context(_ops)

    def capture_end(self) -> None:
        """A breakable graph ends inside an op, and the next begins there, so the recorder stays meanwhile."""
        streams.set_graph_being_captured(None)
        if _IS_DRY:
            work.tally = self._outer_work
        elif not _ops.depth:
            _modes.close()

    def replay(self) -> None:
        for loan in self._loans.values():
            loan.check()
        if work.tally is not None:
            work.tally.update(self._work)
        with torch.inference_mode():
            for node in self._nodes:
                node.run()

    def _is_borrowed(self, tensor: torch.Tensor) -> bool:
        if "in_pool" in marks(tensor) or not (CHECKS_MEMORY and tensor.numel() and _is_on_gpu(tensor)):
            return False
        storage = tensor.untyped_storage()
        if (address := address_of(storage)) not in self._loans:
            # A layer that was skipped would have replaced the indices that it left in an earlier pass.
            if steps.has_skipped_layer and tensor.dtype in INDEX_TYPES:
                return False
            self._loans[address] = _Loan(owner_of(storage), address, summary(tensor), work.site_of(""))
        return True

    def _hold(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as the graph keeps it: with its shape of now, and not keeping another's memory alive."""
        return borrowed(tensor, HOST) if self._is_borrowed(tensor) else tensor.detach()

    def add(
        self,
        function: Function,
        args: Any,
        kwargs: dict[str, Any],
        result: Any,
        *,
        writes: bool = True,
        is_eager: bool = False,
    ) -> None:
        inputs, outputs = list(tensors_in((args, kwargs))), list(tensors_in([result]))
        given = {address_of(tensor.untyped_storage()) for tensor in inputs}
        made = [tensor for tensor in outputs if address_of(tensor.untyped_storage()) not in given]
        if not (made or writes):  # It gave a view.
            return
        is_on_gpu = any(map(_is_on_gpu, inputs))
        if is_on_gpu and streams.current_stream() is streams.default_stream():
            raise streams.hip_error(
                "operation would make the legacy stream depend on a capturing blocking stream"
            )
        for tensor in made:
            marks(tensor).update({"in_pool": True} | ({"on_gpu": True} if is_on_gpu and not _IS_DRY else {}))
        with torch._C._DisableTorchDispatch():
            if _IS_DRY and not is_eager and not any(one.dtype in INDEX_TYPES for one in (*inputs, *outputs)):
                for tensor in inputs:  # A replay would only skip it again.
                    self._is_borrowed(tensor)
                return
            args, kwargs, outputs = mapped((args, kwargs, outputs), torch.Tensor, self._hold)
        self._nodes.append(_Node(function, args, kwargs, outputs, is_eager))

    def add_allocation(self, tensor: torch.Tensor, *, is_empty: bool) -> None:
        marks(tensor)["in_pool"] = True
        keep = _soil if is_empty else id  # The node keeps the memory for those who hold only its address.
        self._nodes.append(_Node(keep, (tensor.detach(),), {}, [], False))

    def add_splitting_op(self, op: OpOverload, args: Any, kwargs: dict[str, Any], run: Function) -> Any:
        streams.set_graph_being_captured(None)
        try:
            with work.counted_in(None):
                result = run()
        finally:
            streams.set_graph_being_captured(self)
        self.add(op, args, kwargs, result, is_eager=True)
        return result


class _Ops(TorchDispatchMode):
    depth = 0
    """How many ops that are written in Python are under way."""

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, graph = kwargs or {}, streams.graph_being_recorded()
        if not graph or types:
            return op(*args, **kwargs)
        if op._schema.name in splitting_ops:
            return graph.add_splitting_op(op, args, kwargs, lambda: op(*args, **kwargs))
        if op.namespace not in ("aten", "prim", "c10d"):
            return self._step_into(op, args, kwargs)
        if waits_for_values(op, args, kwargs):
            streams.wait_on_host()
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        if "empty" in name or name == "lift_fresh":
            graph.add_allocation(result, is_empty="empty" in name)
        elif torch.Tag.inplace_view not in op.tags:
            graph.add(op, args, kwargs, result, writes=op._schema.is_mutable or op.namespace == "c10d")
        return result

    def _step_into(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Such an op is no kernel: only what it launches is replayed."""
        if not (key := python_kernel(op)):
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
    if (streams.is_current_stream_capturing() or work.tally is not None) and _is_on_gpu(tensor):
        streams.wait_on_host(read.__name__)
    return read(tensor, *args, **kwargs)


_ops, _modes = _Ops(), contextlib.ExitStack()


def _launch(name: str, kernel: Function, args: Any, kwargs: dict[str, Any], counts: dict[str, int]) -> Any:
    graph = streams.graph_being_recorded()
    if not graph and work.tally is None:
        return kernel(*args, **kwargs)
    without_recorder = contextlib.nullcontext() if _IS_DRY else _disable_current_modes()
    with streams.inside_kernel(), work.counted_in(None), without_recorder:
        result = kernel(*args, **kwargs)
        if graph:
            graph.add(kernel, args, kwargs, result)
    work.count_launch(name, list(tensors_in((args, kwargs))), list(tensors_in([result])), **counts)
    return result


def launch(kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call what stands for one kernel. A graph records the call, and nothing of how a CPU computes it."""
    return _launch(kernel.__name__, kernel, args, kwargs, {})


def as_kernel(function: Function, name: str = "", **counts: int) -> Function:
    name = name or function.__name__
    return functools.wraps(function)(lambda *args, **kwargs: _launch(name, function, args, kwargs, counts))


def as_collective(function: Function) -> Function:
    """A method is of a library that vLLM calls itself, and a plain function is torch's."""
    name = function.__qualname__
    return as_kernel(function, name if "." in name else f"torch.distributed.{name}", collectives=1)


def note_on_gpu(arguments: Any) -> None:
    """For the arguments of a kernel that only takes the GPU's memory."""
    for tensor in () if _IS_DRY else tensors_in([arguments]):
        marks(tensor)["on_gpu"] = True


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
