"""Runs a `script` step's file: `-m vrepro_backends.script FILE ARG...`.

Python alone exits 0 when the build ends the script early, and when one of the script's threads fails.
"""

import builtins
import os
import sys
import threading
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType, TracebackType
from typing import NoReturn

_BUILD_PACKAGES = ("vllm", "aiter")
_ENDED_EARLY = "the build exited with code 0 before the script had ended"


def _is_builds(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _BUILD_PACKAGES


def _owners(frames: TracebackType | None, script: Path) -> list[str]:
    """`script` or `build` for each frame that is either's, outermost first. Helpers lie beside a script."""
    owners = []
    for frame, _ in traceback.walk_tb(frames):
        if _is_builds(frame):
            owners.append("build")
        elif Path(frame.f_code.co_filename).parent == script.parent:
            owners.append("script")
    return owners


def _fail_with_threads(script: Path) -> None:
    usual_hook = threading.excepthook

    def hook(failed: threading.ExceptHookArgs) -> None:
        error, frames = failed.exc_value, failed.exc_traceback
        is_finding = isinstance(error, AssertionError) or "script" in _owners(frames, script)
        if not (isinstance(error, Exception) and is_finding):
            usual_hook(failed)
            return
        try:  # At once, since the main thread may wait for this one for ever.
            sys.stdout.flush()
            sys.excepthook(type(error), error, frames)
            sys.stderr.flush()
        finally:
            os._exit(1)

    threading.excepthook = hook


def _fail_with_a_hard_exit() -> None:
    leave, process = os._exit, os.getpid()

    def checked(status: int) -> NoReturn:
        if status == 0 and os.getpid() == process and _is_builds(caller := sys._getframe(1)):
            traceback.print_stack(caller)
            print(f"RuntimeError: {_ENDED_EARLY}", file=sys.stderr, flush=True)
            leave(1)
        leave(status)

    os._exit = checked


def main() -> None:
    del sys.argv[0]
    script, module = Path(sys.argv[0]).absolute(), ModuleType("__main__")
    loader = SourceFileLoader("__main__", str(script))
    vars(module).update(__file__=str(script), __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"] = module
    _fail_with_threads(script)
    _fail_with_a_hard_exit()
    try:
        exec(compile(script.read_bytes(), script, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this one
        shown: BaseException = error
        if isinstance(error, SystemExit):
            if error.code not in (0, None) or _owners(frames, script)[-1:] != ["build"]:
                raise
            shown = RuntimeError(_ENDED_EARLY)
        sys.excepthook(type(shown), shown.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    main()
