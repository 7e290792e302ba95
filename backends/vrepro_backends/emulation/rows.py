"""One row for each kernel that has a stand-in: its signature, its checks, its shape rule and its values.

Dry runs and miniatures call the same row. Both run its checks; then a dry run takes the shape rule, and a
miniature the values. A check or a shape rule takes, by name, those arguments that it needs.
"""

import enum
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from vrepro_backends import events
from vrepro_backends.executed import untraced
from vrepro_backends.patching import Function

from . import inventions
from .chosen_kernels import record_call
from .config import config
from .device import graphs
from .modes.dry import tensors

F = TypeVar("F", bound=Function)
AITER_STAND_IN, TORCH_STAND_IN = "aiter-stand-in", "torch-stand-in"
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)

# Each is told of every row whose values are asked for.
listeners: list[Callable[["Row"], None]] = []


class Support(enum.Enum):
    VALUES = "values"
    """Miniatures compute it, and dry runs take its shapes."""
    SHAPES = "shapes"
    """Only dry runs can call it."""
    GUESS = "guess"
    """Its answer is made up, and the result says so."""
    CONSTANT = "constant"
    """It is no kernel, but a type, a class or a fact about the GPU."""


@functools.cache
def _parameters(function: Function) -> dict[str, inspect.Parameter]:
    return {name: one for name, one in inspect.signature(function).parameters.items() if one.kind in _NAMED}


def _call_by_name(function: Function, arguments: dict[str, Any]) -> Any:
    return function(**{name: arguments[name] for name in _parameters(function) if name in arguments})


def _is_off(value: Any) -> bool:
    return value is None or (isinstance(value, int | float | str) and not value)


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    kind: events.KernelKind
    modules: tuple[str, ...]
    """Where it lives. A dry run also finds it by its name alone, wherever the build imports it from."""
    support: Support
    code: Any
    """By `support`: the function that computes, the shape rule, or the answer. It gives the signature."""
    shape: Function | None = None
    """For a row with values. Without one, the kernel returns nothing."""
    check: Function | None = None
    """Raises what the real kernel would raise, or what the memory check finds."""
    hints: tuple[str, ...] = ()
    """Further keywords, which change no value."""
    must_exist: bool = False
    """For a row without values: vLLM imports it beside one that has them, whether or not it calls it."""
    writes: tuple[str, ...] = ()
    """For a compiled op: the arguments that it changes."""

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        parameters = _parameters(self.code).values()
        defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
        positional = (one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD)
        return defaults | dict(zip(positional, args, strict=False)) | kwargs

    @untraced
    def shapes(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.arguments(args, kwargs)
        if self.check:
            _call_by_name(self.check, arguments)
        if self.support is Support.SHAPES:
            return self.code(*args, **kwargs)
        return self.shape and _call_by_name(self.shape, arguments)

    def values(self, *args: Any, **kwargs: Any) -> Any:
        """A call that asks for more than the function does is untestable, rather than wrong or failed."""
        for listener in listeners:
            listener(self)
        require(self.support is Support.VALUES, self.name)
        if self.check:
            _call_by_name(self.check, self.arguments(args, kwargs))
        takes_any = self.code.__code__.co_flags & inspect.CO_VARKEYWORDS
        for name in () if takes_any else kwargs.keys() - _parameters(self.code).keys():
            value = kwargs.pop(name)
            require(name in self.hints or _is_off(value), f"{self.name} with {name}")
        try:
            return self.code(*args, **kwargs)
        except TypeError as error:
            # With no deeper frame in the traceback, the arguments did not fit.
            require(
                bool(error.__traceback__ and error.__traceback__.tb_next), f"this build's call of {error}"
            )
            raise

    def skip(self, *args: Any, **kwargs: Any) -> Any:
        note_skipped(self.kind, self.name)
        inventions.results[inventions.caller().f_code] = self.name
        result = self.shapes(*args, **kwargs)
        for tensor in tensors.tensors_in([result]):
            tensors.mark_unknown(tensor)
        return result

    @functools.cached_property
    def member(self) -> Any:
        """What the build finds under the row's name."""
        if self.support in (Support.CONSTANT, Support.GUESS):
            return self.code
        run = graphs.as_kernel(self.skip if config().mode == "dry" else self.values, self.name)

        @functools.wraps(self.code)
        def call(*args: Any, **kwargs: Any) -> Any:
            return run(*args, **kwargs)

        # vLLM reads signatures to learn what its AITER can do.
        hints = [inspect.Parameter(hint, inspect.Parameter.KEYWORD_ONLY, default=None) for hint in self.hints]
        vars(call)["__signature__"] = inspect.Signature([*_parameters(self.code).values(), *hints])
        return call


class Table(list[Row]):
    """The rows of one library. `names` and `modules` are separated by spaces."""

    def __init__(self, kind: events.KernelKind) -> None:
        self.kind = kind

    def _add(self, names: str, modules: str, support: Support, code: Any, **parts: Any) -> Any:
        parts |= {name: tuple(parts[name].split()) for name in ("hints", "writes") if name in parts}
        for name in reversed(names.split()):
            self.append(Row(name, self.kind, tuple(modules.split()), support, code, **parts))
        return self[-1].member

    def computes(self, modules: str, names: str = "", **parts: Any) -> Callable[[F], F]:
        """The function gives the values of its namesake, or of `names`."""
        return lambda code: self._add(names or code.__name__, modules, Support.VALUES, code, **parts)

    def shapes(self, names: str = "", modules: str = "", **parts: Any) -> Callable[[F], F]:
        """The function is the shape rule of its namesake, or of `names`."""
        return lambda code: self._add(names or code.__name__, modules, Support.SHAPES, code, **parts)

    def in_place(self, names: str, **parts: Any) -> None:
        """These write into tensors that they are given, and return nothing that vLLM reads."""
        self.shapes(names, **parts)(lambda *args, **kwargs: None)

    def constant(self, name: str, value: object, modules: str = "") -> None:
        self._add(name, modules, Support.CONSTANT, value)

    def guess(self, names: str, value: object, what: str, modules: str = "") -> None:
        """These answer from tables that come with the library's source."""

        def answer(*args: Any, **kwargs: Any) -> object:
            inventions.note_guess(what)
            return value

        self._add(names, modules, Support.GUESS, answer)


def note_skipped(kind: events.KernelKind, name: str) -> None:
    events.skipped(kind, name)
    if kind.startswith("aiter"):
        record_call(f"aiter.{name}", sys._getframe(1))


def require(condition: bool, what: str) -> None:
    if not condition:
        raise events.untestable(f"The described GPU has no stand-in for {what}.")


def like(tensor: torch.Tensor, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A result on `tensor`'s device, by default of its shape and type."""
    if not tensors.is_on_gpu(tensor):
        return tensor.new_empty(shape or tensor.shape, dtype=dtype)
    with torch._C._DisableTorchDispatch():  # vLLM warms some kernels up in thousands of calls a layer
        result = tensors.zeros(shape or tensor.shape, None, dtype or tensor.dtype)
    tensors.put_on_gpu(result)
    return result
