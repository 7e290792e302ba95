"""A command and its keeper that another process forks for us. Their pipes tie them to us all the same."""

import contextlib
import json
import os
import select
import socket
from collections.abc import Callable, Mapping

from vrepro.process.tree import GRACE_SECONDS, KEEPER, ProcessTree


class _ForkedKeeper:
    """What `ProcessTree` needs of a `Popen`. The keeper is not our child, but its connection ends with it."""

    def __init__(self, connection: socket.socket, request: Mapping[str, object], status: int) -> None:
        self._connection = connection
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as theirs:
            undo.enter_context(connection)
            (orders, to_orders), (from_output, output) = os.pipe(), os.pipe()
            self.stdin = undo.enter_context(os.fdopen(to_orders, "wb", buffering=0))
            self.stdout = undo.enter_context(os.fdopen(from_output, "rb", buffering=0))
            theirs.callback(os.close, orders)
            theirs.callback(os.close, output)
            socket.send_fds(connection, [b"\n"], [orders, output, status])
            keeper = {"keeper": KEEPER, "grace": str(GRACE_SECONDS)}
            connection.sendall(json.dumps({**request, **keeper}).encode() + b"\n")
            if not (pid := connection.recv(32)):
                raise ConnectionRefusedError(0, "the parent did not fork")
            self.pid = int(pid)
            undo.pop_all()

    def poll(self, seconds: float | None = 0) -> int | None:
        if self._connection.fileno() >= 0 and not select.select([self._connection], [], [], seconds)[0]:
            return None
        return 0

    def wait(self) -> None:
        self.poll(None)
        self._connection.close()


class ForkedTree(ProcessTree):
    def __init__(
        self, connection: socket.socket, request: Mapping[str, object], on_output: Callable[[bytes], object]
    ) -> None:
        self._start(lambda status: _ForkedKeeper(connection, request, status), on_output, "a warm program")
