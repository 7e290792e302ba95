"""Records which of vLLM's files and functions a process executes, as lines of `FILE FUNCTION`.

Each line is written at once, so that a crash loses none. `site` starts this in every process of a run.
"""

import os
import sys
import threading
from types import CodeType, FrameType

ANY_FUNCTION = "*"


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
