"""`breakpoint()` under `vrepro serve`. A worker has no terminal, so pdb talks to it over a socket."""

import os
import pdb
import socket
import sys
from typing import Any

VARIABLE = "VREPRO_DEBUGGER"
WANTS_LINE = "\0"


class _Terminal:
    """Connected only while pdb waits for commands, so that processes take turns."""

    def __init__(self) -> None:
        self._file: Any = None

    def write(self, text: str) -> None:
        if not self._file:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(os.environ[VARIABLE])
                self._file = connection.makefile("rw", encoding="utf-8", errors="replace")
        self._file.write(text)

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def readline(self) -> str:
        self.write(WANTS_LINE)
        self.flush()
        return self._file.readline()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


class _Debugger(pdb.Pdb):
    def interaction(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().interaction(*args, **kwargs)
        finally:
            self.stdout.close()


def set_trace(**_: object) -> None:
    terminal: Any = _Terminal()
    debugger = _Debugger(stdin=terminal, stdout=terminal, nosigint=True)
    debugger.prompt = f"(Pdb {os.getpid()}) "
    debugger.set_trace(sys._getframe(1))
