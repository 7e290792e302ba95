"""Torch in the place of AITER and of vLLM's native code: thin adapters over `vrepro_backends.ops`."""

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Any

from vrepro_backends.events import untestable

from ..aiter_types import FP8 as FP8

AITER = "aiter-stand-in"
TORCH = "torch-stand-in"

# How often each stand-in was called in this process, by its own name.
calls: collections.Counter[str] = collections.Counter()


def _is_off(value: Any) -> bool:
    return value is None or (isinstance(value, int | float | str) and not value)


def require(condition: bool, what: str) -> None:
    if not condition:
        raise untestable(f"The described GPU has no stand-in for {what}.")


def stand_in(*ignored: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a call untestable, rather than wrong or failed, if it asks for more than the function does.

    Keywords that the function lacks are dropped if they are `ignored` (hints for speed), or are off.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)
        known = signature.parameters.keys()

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            calls[function.__name__] += 1
            for name in kwargs.keys() - known:
                value = kwargs.pop(name)
                require(name in ignored or _is_off(value), f"{function.__name__} with {name}")
            try:
                return function(*args, **kwargs)
            except TypeError as error:
                # With no deeper frame in the traceback, the arguments did not fit.
                fitted = error.__traceback__ is not None and error.__traceback__.tb_next is not None
                require(fitted, f"this build's call of {error}")
                raise

        return checked

    return decorate
