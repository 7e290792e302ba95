"""Launches a kernel: binds its arguments, and runs its grid in groups of programs that agree."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, _normalize_ty, mangle_type

from vrepro_backends.events import memory_checked, untestable

from .. import memory_check
from ..config import config
from ..device import graphs
from ..memory_check.faults import MemoryCheckError
from . import block_types, language, origins
from .bounds import Bounds
from .builder import LockstepBuilder
from .schedule import Schedule, SpinError
from .values import Value, converted

Kernel: TypeAlias = interpreter.InterpretedFunction | JITFunction

_INTEGERS = ("i32", "i64", "u32", "u64")
# Half the stall limit, so that the run ends here before the harness takes the server for hung.
PATIENCE_SECONDS = config().stall_seconds / 2
_builder = LockstepBuilder()
_schedules: list[Schedule] = []  # that of the launch under way


@functools.cache
def _overrides() -> list[tuple[Any, str, Any, Any]]:
    """Owner, name, its usual value and its value inside a kernel. Triton works these out at every call."""
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    inside = {(owner, name): getattr(owner, name) for owner, name, _ in scope._changes}
    scope.restore()
    for module in (tl, tl.core):
        inside[module, "range"] = language.loop
        inside[module, "reduce"] = language.reduce
        inside[module, "associative_scan"] = language.scan
    for name, function in language.LIBDEVICE.items():
        inside[libdevice, name] = language.elementwise(function)
    inside[tl.block_type, "__init__"] = block_types.initialize_block_type
    inside[tl.tensor, "__init__"] = block_types.initialize_tensor
    inside[tl.block_type, "to_ir"] = lambda block, builder: block
    inside[tl.tensor, "__bool__"] = language.truth
    inside[tl.tensor, "__index__"] = language.index
    inside[tl.tensor, "T"] = property(lambda block: tl.trans(block))
    inside[interpreter, "TensorHandle"] = Value
    inside[interpreter.interpreter_semantic, "builder"] = _builder
    for kind in (interpreter.InterpretedFunction, JITFunction):
        inside[kind, "__call__"] = _call_from_kernel
    # Without TRITON_INTERPRET, methods such as `x.sum()` are kernels that only the compiler binds.
    for name, member in vars(tl.tensor).items():
        if isinstance(member, JITFunction):
            inside[tl.tensor, name] = functools.partialmethod(_call_as_method, member)
    return [(owner, name, vars(owner).get(name), value) for (owner, name), value in inside.items()]


@contextlib.contextmanager
def _inside_kernel() -> Iterator[None]:
    for owner, name, _, value in _overrides():
        setattr(owner, name, value)
    try:
        with np.errstate(all="ignore"):  # masked lanes divide by zero and overflow, as on a GPU
            yield
    finally:
        for owner, name, usual, _ in _overrides():
            if usual is None:
                delattr(owner, name)
            else:
                setattr(owner, name, usual)


@functools.cache
def _body(function: Callable[..., Any]) -> Callable[..., Any]:
    rewritten = language.Rewriter(function).rewrite_ast()
    # A module may have taken its own name for a function of the language, as in `exp = tl.exp`.
    inside = {id(usual): value for _, _, usual, value in _overrides() if inspect.isfunction(usual)}
    visible = rewritten.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    module = {name: inside.get(id(value), value) for name, value in visible.items()}
    namespace = language.BUILTINS | {"__While": lambda: _schedules[0].turns()} | module
    body = types.FunctionType(rewritten.__code__, namespace, None, rewritten.__defaults__)
    body.__kwdefaults__ = rewritten.__kwdefaults__
    return body


def _call_from_kernel(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    return _body(kernel.fn)(*args, **kwargs)


def _call_as_method(block: tl.tensor, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    return _body(kernel.fn)(block, *args, **kwargs)


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, str]]:
    """And Triton's name for each annotated type, such as `i64` or `constexpr`."""
    annotations = inspect.get_annotations(function)
    return inspect.signature(function), {name: _normalize_ty(kind) for name, kind in annotations.items()}


def _argument(name: str, value: Any, annotation: str = "") -> Any:
    if "constexpr" in annotation:
        return value
    if isinstance(value, tuple):
        return interpreter._tuple_create(value, (_argument(name, member) for member in value))
    if isinstance(value, float):
        return tl.tensor(_builder.get_fp32(value), tl.float32)
    if isinstance(value, int) and not isinstance(value, bool):
        # The width decides where offsets wrap. Triton's own interpreter ignores the annotation.
        dtype = tl.str_to_ty(annotation if annotation in _INTEGERS else mangle_type(value), None)
        number = converted(np.array([value]), dtype)
        number.origin = origins.of_number(number.data)
        return tl.tensor(number, dtype)
    argument = interpreter._implicit_cvt(value)
    if _builder.bounds and hasattr(value, "data_ptr"):
        _builder.bounds.add_argument(name, value)
        argument.handle.origin = argument.handle.data
    return argument


def run(kernel: Kernel, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    """Takes the place of `InterpretedFunction.run`."""
    if warmup:
        return
    signature = _parameters(kernel.fn)[0]
    # The other keywords, such as num_warps, are for the compiler.
    bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in signature.parameters})
    bound.apply_defaults()
    sizes = tuple(int(size) for size in (grid(bound.arguments) if callable(grid) else grid))
    graphs.note_on_gpu(bound.arguments)
    graphs.launch(_run_grid, kernel, sizes, bound.arguments)


def _run_grid(kernel: Kernel, sizes: tuple[int, ...], given: dict[str, Any]) -> None:
    annotations = _parameters(kernel.fn)[1]
    if memory_check.ENABLED:
        memory_checked()
        _builder.bounds = Bounds(kernel.__name__, Schedule.run_group.__code__)
    with _inside_kernel():
        try:
            arguments = {
                name: _argument(name, value, annotations.get(name, "")) for name, value in given.items()
            }
            body = functools.partial(_body(kernel.fn), **arguments)
            _schedules.append(Schedule(_builder, body, sizes, PATIENCE_SECONDS))
            _schedules[0].run()
        except MemoryCheckError:
            raise
        except SpinError as error:
            raise untestable(
                f"A `while` loop of the Triton kernel {kernel.fn.__module__}.{kernel.__name__} did not end "
                f"within {PATIENCE_SECONDS:g} s on a CPU, where it may wait for something that only a GPU "
                "does. If it is merely slow, raise timeouts.stall."
            ) from error
        except Exception as error:
            # Only a compiler could tell a broken kernel from one that an interpreter cannot run.
            raise untestable(
                f"The Triton kernel {kernel.fn.__module__}.{kernel.__name__} cannot be interpreted "
                f"on a CPU: {error!r}"
            ) from error
        finally:
            _builder.bounds = None  # these would keep the arguments alive
            _schedules.clear()
