"""Where a skipped kernel's missing values steer the build's Python, an error may not be its fault."""

import sys
import traceback
from types import CodeType, FrameType

import torch

from vrepro_backends import events

_OURS = ("vrepro_backends.", "torch.", "triton.")
_guessed_in: set[CodeType] = set()


def mark_unknown(tensor: torch.Tensor) -> None:
    tensor.untyped_storage().is_unknown = True


def mark_known(tensor: torch.Tensor) -> None:
    vars(tensor.untyped_storage()).pop("is_unknown", None)


def is_unknown(tensor: torch.Tensor) -> bool:
    return "is_unknown" in vars(tensor.untyped_storage())


def caller() -> FrameType:
    """The innermost frame of the build."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame = frame.f_back
    return frame


def note_guess(what: str = "a value that no kernel computed") -> None:
    """The build's Python is about to be given `what`."""
    code = caller().f_code
    _guessed_in.add(code)
    events.deviation(f"{code.co_qualname} was given a guess for {what}.")


def after_guess(error: BaseException) -> str | None:
    *_, last = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    own = [
        frame
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(_OURS)
    ]
    code = (own[-1] if own else last).f_code
    if code in _guessed_in and isinstance(
        error, AssertionError | ValueError | ArithmeticError | IndexError | RuntimeError
    ):
        return f"{code.co_qualname} raised {error!r} on a guessed value, so a dry run cannot judge it."
    return None
