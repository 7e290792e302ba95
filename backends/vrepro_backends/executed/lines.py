"""Records which of vLLM's lines a process executes, with coverage.py, as lines of `FILE N,N,N`.

coverage.py saves as a process exits, but a server's processes are killed. So a thread writes what is new.
"""

import _thread
import atexit
import os
import sys
import time
from typing import NoReturn

from . import append, leave_libraries_untraced

_SECONDS_BETWEEN_WRITES = 0.1


def record_lines(record: str, package: str, library: str) -> None:
    """`package` is the `vllm` folder, and `library` the folder that holds coverage.py."""
    sys.path.insert(0, library)
    try:
        import coverage
    finally:
        sys.path.remove(library)
    measurement = coverage.Coverage(data_file=None, config_file=False, source_dirs=[package])
    leave_libraries_untraced()
    measurement.start()
    executed: dict[str, set[int]] = measurement._collector.data
    written: dict[str, set[int]] = {}
    inside = f"{os.path.realpath(package)}/"

    def write() -> None:
        new, rows = {}, []
        for file, lines in executed.copy().items():
            if len(lines) != len(known := written.setdefault(file, set())) and (unwritten := lines - known):
                new[file] = unwritten
                rows.append(f"vllm/{file.removeprefix(inside)} {','.join(map(str, unwritten))}\n")
        if rows:
            append(record, "".join(rows))
        for file, lines in new.items():  # Only now, since an exit may stop this thread at any line.
            written[file] |= lines

    leave = os._exit

    def write_and_leave(status: int) -> NoReturn:
        try:
            write()
        finally:  # A signal's exception must not send a forked child on into its parent's code.
            leave(status)

    def keep_writing() -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_WRITES)
            write()

    def start_writing() -> None:
        _thread.start_new_thread(keep_writing, ())  # `threading` would trace it, and show it to vLLM.

    start_writing()
    os.register_at_fork(after_in_child=start_writing)
    atexit.register(write)
    os._exit = write_and_leave  # A forked child ends by it, and runs no exit handler.
