"""Which of AITER's functions vLLM called, and with what."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]  # by AITER's names for them, however they were passed


def _recorded(function: Callable[..., Any], name: str, calls: list[Call]) -> Callable[..., Any]:
    @functools.wraps(function)
    def record(*args: Any, **kwargs: Any) -> Any:
        names = inspect.signature(function).parameters
        calls.append(Call(name, dict(zip(names, args, strict=False)) | kwargs))
        return function(*args, **kwargs)

    return record


def _namespaces(package: str) -> list[dict[str, Any]]:
    return [vars(module) for name, module in list(sys.modules.items()) if name.split(".")[0] == package]


@contextlib.contextmanager
def aiter_calls(*modules: str) -> Iterator[list[Call]]:
    """Lists the calls of AITER, or of its stand-ins, in order.

    Real AITER loads its modules on demand: name those of interest, such as "aiter.fused_moe".
    """
    for name in ("aiter", *modules):
        importlib.import_module(name)
    calls: list[Call] = []
    recorders = {
        value: _recorded(value, name, calls)
        for namespace in _namespaces("aiter")
        for name, value in namespace.items()
        if type(value) is FunctionType and not name.startswith("_")
    }
    with contextlib.ExitStack() as stack:
        # vLLM may have taken a function already, with `from aiter import ...`.
        for namespace in _namespaces("aiter") + _namespaces("vllm"):
            for name, value in list(namespace.items()):
                if type(value) is FunctionType and value in recorders:
                    stack.callback(namespace.__setitem__, name, value)
                    namespace[name] = recorders[value]
        yield calls
