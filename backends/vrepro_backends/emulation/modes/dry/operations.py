"""Every torch op of the worker. Small ones and index arithmetic are computed; the rest get only shapes."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from vrepro_backends import events
from vrepro_backends.emulation import inventions
from vrepro_backends.emulation.device import graphs, streams, work
from vrepro_backends.emulation.device.placement import mark_pinned
from vrepro_backends.emulation.memory_check import indices
from vrepro_backends.emulation.tracing import is_faking
from vrepro_backends.emulation.vllm_ops.gemm import check_scaled_mm
from vrepro_backends.executed import untraced

from . import tensors
from .tensors import HOST, INDEX_TYPES, META, mapped, tensors_in

MOST_VALUES = 1 << 15
MOST_INDICES = 1 << 22

_FAILED = object()
_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_ZEROS = {"zeros", "zeros_like", "new_zeros"}
_OVERWRITING = {"copy_", "fill_", "zero_"}
_METADATA = {
    "_unsafe_view",
    "set_",
    "resize_",
    "record_stream",
    "is_pinned",
    "_has_compatible_shallow_copy_type",
    "is_same_size",
}
_NO_CPU_KERNEL = ("not implemented for", "Could not run", "Promotion for Float8", "only supported on CUDA")


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class _Argument:
    """A result that is one of the op's own tensors."""

    place: int


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


_results: dict[Any, Any] = {}


def shapes_of(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's result by its meta or fake kernel, with a `_Layout` or an `_Argument` for each tensor."""
    key = (op, _key(args), _key(tuple(kwargs.items())))
    if key not in _results:
        args, values = mapped((args, tuple(kwargs.values())), torch.Tensor, _on_meta)
        places = {id(tensor): place for place, tensor in enumerate(tensors_in((args, values)))}
        kwargs = {name: value for name, value in zip(kwargs, values, strict=True) if name != "generator"}
        kwargs |= {"device": META} if _facts(op).takes_device else {}
        _results[key] = mapped(
            op(*args, **kwargs),
            torch.Tensor,
            lambda one: (
                _Argument(places[id(one)])
                if id(one) in places
                else _Layout(one.shape, one.stride(), one.dtype)
            ),
        )
    return _results[key]


def hollow(shapes: Any, inputs: list[torch.Tensor]) -> Any:
    return mapped(
        shapes,
        (_Layout, _Argument),
        lambda one: (
            inputs[one.place]
            if isinstance(one, _Argument)
            else tensors.zeros(one.shape, one.strides, one.dtype)
        ),
    )


@dataclass(frozen=True)
class _Facts:
    name: str
    takes_device: bool
    is_view: bool
    is_composite: bool
    reads_values: bool  # its result is a Python value, or has a shape that depends on them
    written: tuple[tuple[int, str], ...]


@functools.cache
def _facts(op: OpOverload) -> _Facts:
    schema, name = op._schema, op.overloadpacket.__name__
    has_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    return _Facts(
        name=name,
        takes_device=any(argument.name == "device" and argument.kwarg_only for argument in schema.arguments),
        is_view=op.is_view
        or name in _METADATA
        or torch.Tag.inplace_view in op.tags
        or name.startswith("sym_"),
        is_composite=op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd),
        reads_values=bool(schema.returns) and not has_tensors,
        written=tuple(
            (place, argument.name)
            for place, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ),
    )


def written_by(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return list(
        tensors_in(
            args[place] if place < len(args) else kwargs.get(name) for place, name in _facts(op).written
        )
    )


class DryOperations(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, run_custom_op: Callable[["DryOperations", OpOverload, Any, dict[str, Any]], Any]
    ) -> None:
        super().__init__()
        self._run_custom_op = run_custom_op
        # Quantized weights are packed into integers, so while they load, few of those are indices.
        self.most_indices = 2 * MOST_VALUES

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self in _get_current_dispatch_mode_stack() else self

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A fake tensor takes no memory.
        if types or not isinstance(op, OpOverload) or is_faking():
            return op(*args, **kwargs)
        if op.namespace not in ("aten", "prim"):
            return self._run_custom_op(self, op, args, kwargs)
        return self._run_torch_op(op, args, kwargs)

    @untraced
    def _run_torch_op(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        facts = _facts(op)
        if facts.is_composite and (facts.is_view or facts.name in ("item", "is_nonzero", "type_as")):
            with self:  # it may or may not copy
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if facts.is_view:
            return op(*args, **kwargs)
        if facts.name == "_scaled_mm":
            check_scaled_mm(*args[:2])

        inputs = list(tensors_in((args, tuple(kwargs.values()))))
        device = kwargs.get("device") if facts.takes_device else None
        if device == META or any(tensor.is_meta for tensor in inputs if device is None):
            return op(*args, **kwargs)
        # torch takes an unnamed device from the first argument, which it knows to be on the CPU.
        is_on_gpu = (device is not None and device.type == "cuda") or (
            (device is None or facts.name == "_to_copy") and any(map(tensors.is_on_gpu, inputs))
        )
        graph = streams.graph_being_recorded()
        is_watched = is_on_gpu and (graph or work.tally is not None) and facts.name not in _EMPTY
        if is_watched and (
            graphs.waits_for_values(op, args, kwargs) or _is_blocking_copy(facts, args, kwargs)
        ):
            streams.wait_on_host(facts.name)
        on_host = {name: value for name, value in kwargs.items() if name != "pin_memory"}
        if facts.takes_device:
            on_host["device"] = HOST
        result, is_computed = self._run(op, facts, args, on_host, inputs)

        own = {id(tensor) for tensor in inputs}
        made = [tensor for tensor in tensors_in([result]) if id(tensor) not in own]
        for tensor in made if is_on_gpu else ():
            tensors.put_on_gpu(tensor)
        for tensor in made if kwargs.get("pin_memory") else ():
            mark_pinned(tensor)
        outputs = [*made, *written_by(op, args, kwargs)]
        if facts.name not in _EMPTY and facts.name not in _ZEROS:
            self._track_unknowns(facts, inputs, outputs, is_computed)
        if is_watched and outputs:
            work.count_launch(facts.name, inputs, outputs)
            if graph:
                graph.add(op, args, kwargs, result, writes=bool(facts.written))
        return result

    def _run(
        self, op: OpOverload, facts: _Facts, args: Any, kwargs: Any, inputs: list[torch.Tensor]
    ) -> tuple[Any, bool]:
        if facts.name in _EMPTY or facts.name in _ZEROS:
            return hollow(shapes_of(op, args, kwargs), inputs), True
        is_indexing = facts.name in work.INDEXING
        is_small = all(self._is_small(one.shape, one.dtype) for one in inputs[is_indexing:])
        if is_indexing:
            _check_rows(facts.name, args)
            is_small &= _cells_filled(facts.name, args) <= MOST_INDICES
        if facts.reads_values:
            is_plain = is_small or (facts.name == "equal" and args[0].shape != args[1].shape)
            return (op(*args, **kwargs), True) if is_plain else (True, False)
        try:
            shapes = shapes_of(op, args, kwargs)
        except NotImplementedError as error:
            if not (is_small or torch.Tag.dynamic_output_shape in op.tags):
                raise events.untestable(f"A dry run does not know the shape of what {op} gives.") from error
            shapes = _FAILED
        except RuntimeError:
            if facts.name == "_scaled_mm":  # A CPU's would go on, at the real size.
                raise
            shapes = _FAILED
        if shapes is _FAILED:
            # Its shapes depend on values, or its arguments are wrong. A CPU's kernel has a GPU's words.
            return op(*args, **kwargs), True
        layouts: list[_Layout] = []
        mapped(shapes, _Layout, layouts.append)
        if is_small and all(self._is_small(one.shape, one.dtype) for one in layouts):
            try:
                return op(*args, **kwargs), True
            except (NotImplementedError, RuntimeError) as error:
                if not any(words in str(error) for words in _NO_CPU_KERNEL):
                    raise
        events.skipped("torch", facts.name)
        result = hollow(shapes, inputs)
        # Such a test of values is nearly always an assertion that they are sound.
        return (result.fill_(True) if facts.name == "all" else result), False

    def _is_small(self, shape: Any, dtype: torch.dtype) -> bool:
        return torch.Size(shape).numel() <= (self.most_indices if dtype in INDEX_TYPES else MOST_VALUES)

    def _track_unknowns(
        self, facts: _Facts, inputs: list[torch.Tensor], outputs: list[torch.Tensor], is_computed: bool
    ) -> None:
        overwrites = facts.name in _OVERWRITING
        is_unknown = not is_computed or any(map(tensors.is_unknown, inputs[overwrites:]))
        if is_unknown and facts.reads_values:
            inventions.note_guess("a value that no kernel computed")
        for tensor in outputs:
            if overwrites:  # Weights may be loaded again.
                tensors.marks(tensor).pop("is_shuffled", None)
            if is_unknown:
                tensors.mark_unknown(tensor)
            elif overwrites and tensor.nbytes == tensor.untyped_storage().nbytes():
                tensors.mark_known(tensor)


def _is_blocking_copy(facts: _Facts, args: Any, kwargs: dict[str, Any]) -> bool:
    """Between the host and the GPU. A pinned source may be the GPU's own view of the host's memory."""
    if facts.name not in ("copy_", "_to_copy") or kwargs.get("non_blocking") or any(args[2:]):
        return False
    source = args[facts.name == "copy_"]
    if tensors.is_on_gpu(source):
        return facts.name == "copy_" and not tensors.is_on_gpu(args[0])
    return bool(source.numel()) and not source.is_pinned()


def _cells_filled(name: str, args: Any) -> int:
    """A few indices can name whole rows of a large table."""
    if name == "index_fill_":
        return args[2].numel() * args[0].numel() // max(args[0].shape[args[1]], 1) if args[0].dim() else 1
    if name in ("index_put_", "_index_put_impl_") and len(args[1]) == 1 and args[0].dim():
        return (
            args[1][0].numel()
            * args[0].shape[args[1][0].dim() if args[1][0].dtype is torch.bool else 1 :].numel()
        )
    return 0


def _check_rows(name: str, args: Any) -> None:
    """A lookup that is skipped must still name rows that are there."""
    if name == "embedding":
        indices.inside(name, "row", args[1], len(args[0]), args[0])
    elif name == "index" and (rows := args[1][0]) is not None and rows.dtype in (torch.int32, torch.int64):
        indices.inside(name, "row", rows.where(rows >= 0, rows + len(args[0])), len(args[0]), args[0])
    elif name == "index_select" and args[0].dim():
        indices.inside(name, "row", args[2], args[0].shape[args[1]], args[0])
