"""What the emulation guessed or made up. An error that follows from one of these is not the build's."""

import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType

from vrepro_backends import events

TEXT_ONLY, REMOTE_CODE = "text only", "remote code"
FILES_FIX = "give a folder with all of the model's small files with --hf-config"
GO_BETWEENS = (
    "vrepro_backends.",
    "torch.",
    "triton.",
    "contextlib",
    "functools",
    "importlib.",
    "_frozen_importlib",
)
_FILES = "VREPRO_STAND_IN_FILES"  # a variable, so that the engine's process knows too

# Whether this process has taken the host's memory for the GPU's.
is_gpu_in_use = False
# What each of the build's functions was given a guess for.
guesses: dict[CodeType, str] = {}
# The last kernel whose result each of the build's functions got from a shape rule.
results: dict[CodeType, str] = {}
# Each is told of every guess, and of the frame that is given it.
listeners: list[Callable[[str, FrameType], None]] = []


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def caller() -> FrameType:
    """The innermost frame of the build, or of a script."""
    frame = sys._getframe(1)
    while frame.f_back and f"{module_of(frame)}.".startswith(GO_BETWEENS):
        frame = frame.f_back
    return frame


def note_guess(what: str) -> None:
    """The build's Python is about to be given a guess for `what`."""
    code = (frame := caller()).f_code
    for listener in listeners:
        listener(what, frame)
    guesses[code] = what
    events.deviation(f"{code.co_qualname} was given a guess for {what}.")


def note_file(what: str) -> None:
    os.environ[_FILES] = ",".join([*files(), what])


def files() -> list[str]:
    """The model's files that have a stand-in."""
    return list(filter(None, os.environ.get(_FILES, "").split(",")))
