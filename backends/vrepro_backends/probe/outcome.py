"""Tells a probe that does not fit a build from one that found a fault in it."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import NoReturn

from vrepro_backends.emulation.config import is_emulated
from vrepro_backends.events import UntestableError

UNTESTABLE = 125
_BUILD_PACKAGES = ("vllm", "aiter")


def untestable(reason: str) -> NoReturn:
    """End the probe with no verdict on this build."""
    raise UntestableError(reason)


def _described(error: BaseException) -> str:
    return " ".join([f"{type(error).__name__}:", *str(error).split()])


@contextlib.contextmanager
def setting_up(what: str = "set itself up") -> Iterator[None]:
    """Any error in here but a broken import makes the build untestable: The probe could not `what`."""
    try:
        yield
    except UntestableError:
        raise
    except Exception as error:
        if _is_broken_import(error):
            raise
        raise UntestableError(f"The probe could not {what}: {_described(error)}") from error


def _raised_inside_build(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] in _BUILD_PACKAGES for module in modules)


def _is_broken_import(error: BaseException) -> bool:
    """Whether the build fails to import something. The harness tells if that is a package we lack."""
    if isinstance(error, SyntaxError):
        return any(f"/{package}/" in (error.filename or "") for package in _BUILD_PACKAGES)
    return isinstance(error, ImportError | NameError) and _raised_inside_build(error)


def why_untestable(error: BaseException) -> str | None:
    """None if the error is a finding, as it is when vLLM's own code misses an attribute."""
    if isinstance(error, UntestableError):
        return str(error)
    if isinstance(error, AttributeError | TypeError | ImportError) and not _raised_inside_build(error):
        return f"The probe does not fit this build: {_described(error)}"
    if is_emulated():
        from vrepro_backends.emulation.blame import missing_stand_in

        return missing_stand_in(error)
    return None


def judge_uncaught_errors() -> None:
    if not __debug__:
        print("A probe's findings are asserts, which PYTHONOPTIMIZE removes; unset it.", file=sys.stderr)
        sys.exit(UNTESTABLE)
    usual_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        sys.stdout.flush()
        # torch.distributed wraps this hook, and holds back what it prints until it returns.
        with contextlib.redirect_stderr(sys.__stderr__):
            usual_hook(kind, error, frames)
        if reason := why_untestable(error):
            print(reason, file=sys.__stderr__, flush=True)
            os._exit(UNTESTABLE)  # the harness quotes the last line, so no exit handler may print another

    sys.excepthook = hook
