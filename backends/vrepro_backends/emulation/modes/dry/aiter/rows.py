"""The rows of the table: what each of AITER's functions returns, and what it refuses."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from vrepro_backends import events
from vrepro_backends.emulation.chosen_kernels import record_call

from .. import guesses, tensors
from ..custom_ops import leave_to_fake
from ..operations import tensors_in

F = TypeVar("F", bound=Callable[..., Any])

FURTHER = "--aiter pinned runs AITER's own Python, and goes further"
# By a function's or a value's own name, which AITER keeps when it moves one to another module.
ROWS: dict[str, Any] = {}


def _note_call(name: str) -> None:
    events.skipped("AITER functions", name)
    record_call(f"aiter.{name}", sys._getframe(2))


class WithoutRule:
    """AITER has the name. An op for which vLLM has a fake implementation may call it, and nothing else."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _note_call(self.__name__)
        leave_to_fake(sys._getframe(1))
        self._give_up()

    def _give_up(self, *args: Any) -> NoReturn:
        raise events.untestable(f"A dry run does not know what AITER's {self.__name__} gives; {FURTHER}.")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") and name != "__signature__":
            raise AttributeError(name)
        self._give_up()

    __getitem__ = __iter__ = __int__ = __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _give_up
    __add__ = __radd__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = __rmod__ = _give_up


def row(*names: str, takes: str = "", is_kernel: bool = True) -> Callable[[F], F]:
    """The function stands for its namesake, or for `names`. vLLM looks for `takes` in its signature."""

    def add(rule: F) -> F:
        for name in names or (rule.__name__,):
            ROWS[name] = _recorded(name, rule, takes.split()) if is_kernel else rule
        return rule

    return add


def _recorded(name: str, rule: Callable[..., Any], takes: list[str]) -> Callable[..., Any]:
    @functools.wraps(rule)
    def call(*args: Any, **kwargs: Any) -> Any:
        _note_call(name)
        result = rule(*args, **kwargs)
        for tensor in tensors_in([result]):
            guesses.mark_unknown(tensor)
        return result

    named = [
        one
        for one in inspect.signature(rule).parameters.values()
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
    ]
    more = [inspect.Parameter(word, inspect.Parameter.KEYWORD_ONLY) for word in takes]
    call.__signature__ = inspect.Signature([*named, *more])  # type: ignore[attr-defined]
    return call


def in_place(names: str, takes: str = "") -> None:
    """These write into tensors that they are given, and return nothing that vLLM reads."""
    row(*names.split(), takes=takes)(lambda *args, **kwargs: None)


def guessed(name: str, value: object, what: str) -> None:
    """It answers from tables that come with AITER's source."""

    def answer(*args: Any, **kwargs: Any) -> object:
        events.deviation(f"AITER's {name} was not asked; {what}.")
        return value

    ROWS[name] = answer


def like(tensor: torch.Tensor, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A result on `tensor`'s device, by default of its shape and type."""
    if not tensors.is_on_gpu(tensor):
        return tensor.new_empty(shape or tensor.shape, dtype=dtype)
    with torch._C._DisableTorchDispatch():  # vLLM warms some kernels up in thousands of calls a layer
        result = tensors.zeros(shape or tensor.shape, None, dtype or tensor.dtype)
    tensors.put_on_gpu(result)
    return result
