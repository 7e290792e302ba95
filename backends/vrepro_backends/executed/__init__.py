"""Records which of vLLM's files and functions a process executes, as lines of `FILE FUNCTION`.

Each line is written at once, so that a crash loses none. `site` starts this in every process of a run.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any, TypeVar, cast

ANY_FUNCTION = "*"
F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """For code that never calls vLLM's. A trace function makes all Python half as fast."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        trace = sys.gettrace()
        sys.settrace(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(trace)

    return cast(F, run) if os.environ.get("VREPRO_TRACED_PACKAGE") else function


def leave_libraries_untraced() -> None:
    """While they are imported. Only large ones that know nothing of vLLM, since a plugin may import it."""
    traced, quick = SourceFileLoader.exec_module, untraced(SourceFileLoader.exec_module)
    libraries = {"torch", "transformers", "triton", "torchvision", "scipy", "numpy", "openai", "fastapi"}

    class Choice:
        """A function in its place would add a frame to the traceback of every import."""

        def __get__(self, loader: SourceFileLoader | None, owner: type) -> object:
            is_library = loader and loader.name.partition(".")[0] in libraries
            return (quick if is_library else traced).__get__(loader, owner)

    SourceFileLoader.exec_module = Choice()  # type: ignore[method-assign, assignment]


def append(record: str, text: str) -> None:
    # Opened each time, since a program may close descriptors that it does not know.
    try:
        descriptor = os.open(record, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        try:
            os.write(descriptor, os.fsencode(text))
        finally:
            os.close(descriptor)
    except OSError:
        pass  # The record is only a hint, and must not fail the run.


def record_functions(record: str, package: str) -> None:
    """`package` is the `vllm` folder."""
    seen: dict[int, CodeType] = {}  # Keeping the code keeps its id from being used again.
    inside = f"{package}/"

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if id(code := frame.f_code) not in seen:
            seen[id(code)] = code
            if code.co_filename.startswith(inside):
                append(record, f"vllm/{code.co_filename.removeprefix(inside)} {code.co_qualname}\n")

    leave_libraries_untraced()
    threading.settrace(on_call)
    sys.settrace(on_call)


def record_files(record: str) -> None:
    """Where a trace function could change what happens: under torch.compile, or in a race on a real GPU."""

    class Finder:
        @staticmethod
        def find_spec(name: str, *_: object) -> None:
            if name.partition(".")[0] == "vllm":
                path = name.replace(".", "/")
                append(record, f"{path}.py {ANY_FUNCTION}\n{path}/__init__.py {ANY_FUNCTION}\n")

    sys.meta_path.insert(0, Finder)
