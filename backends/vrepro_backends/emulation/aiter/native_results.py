"""What a skipped native function of AITER returns."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from vrepro_backends import events

# The argument that a function fills and returns, under the names that AITER's declarations give it.
_OUTPUTS = ("Out", "out", "Y", "out_", "output", "o", "D")


def _padded_rows(M: int, N: int, K: int, gl: int) -> int:
    """The number of rows under which a GEMM's tuning is looked up, finely at level 0 and coarsely at 1."""
    if gl == 0:
        step = 16 if M <= 256 else 32 if M <= 1024 else 64 if M <= 4096 else 128
        return -(-M // step) * step
    return 8192 if M > 8192 and N > 4096 else 1 << (M - 1).bit_length()


_RULES: dict[str, Callable[..., Any]] = {"get_padded_m": _padded_rows}
_GUESSES = {"meta_size": 0, "topk_use_mulblocks": False}


def result_of(name: str, call: inspect.BoundArguments, fake: Callable[..., Any] | None) -> Any:
    returns = call.signature.return_annotation
    if name in _RULES:
        return _RULES[name](*call.args, **call.kwargs)
    if name in _GUESSES or name.endswith("_workspace_size"):
        guess = _GUESSES.get(name, 0)
        events.deviation(f"AITER's native {name} was taken to give {guess}.")
        return guess
    if returns in (None, "None", inspect.Signature.empty):
        return None
    if fake:
        # Some fakes lag their function by an argument or two.
        known = inspect.signature(fake).parameters
        takes_all = any(one.kind is one.VAR_POSITIONAL for one in known.values())
        return fake(*list(call.arguments.values())[: None if takes_all else len(known)])
    for output in _OUTPUTS if returns is torch.Tensor else ():
        if isinstance(call.arguments.get(output), torch.Tensor):
            return call.arguments[output]
    raise events.untestable(f"A dry run does not know what AITER's native function {name} returns.")
