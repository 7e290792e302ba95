"""Imports the modules, and forks a program for each request: `-m vrepro_backends.warm.parent FD MODULE...`.

FD is a listening socket. The harness's side is `vrepro.node.server.warm`.
"""

import contextlib
import ctypes
import gc
import json
import os
import resource
import socket
import struct
import sys
import time
from importlib import import_module
from typing import Any

from .preloaded import Preloaded
from .program import SET_BY_VLLM, Program

_IDLE_SECONDS = 20
_PR_SET_CHILD_SUBREAPER = 36


def _preload(names: list[str]) -> Preloaded:
    preloaded = Preloaded()
    gc.disable()
    with preloaded.noting():
        for name in names:
            import_module(name)
            os.environ.update(SET_BY_VLLM)
    preloaded.settle()
    # A collection in a program would otherwise touch, and so copy, every page.
    gc.freeze()
    gc.enable()
    return preloaded


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return struct.unpack("3i", credentials)[1] == os.getuid()


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _serve(listener: socket.socket) -> socket.socket:
    """Returns only in a fork, with its request's connection."""
    listener.settimeout(1)
    last_busy = time.monotonic()
    while time.monotonic() - last_busy < _IDLE_SECONDS:
        with contextlib.suppress(TimeoutError):
            connection = listener.accept()[0]
            if _is_own_user(connection) and not os.fork():
                listener.close()
                return connection
            connection.close()
            last_busy = time.monotonic()
        if _has_children():
            last_busy = time.monotonic()
    os._exit(0)


def _fork_under_keeper(request: dict[str, Any], connection: socket.socket, pipes: list[int]) -> None:
    """Returns in the program's process. This one becomes its keeper, and holds the connection to its end."""
    orders, output, status = pipes
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    gate, gate_holder = os.pipe()
    if pid := os.fork():
        os.dup2(orders, 0)
        for descriptor in (status, gate_holder, connection.fileno()):
            os.set_inheritable(descriptor, True)
        connection.sendall(b"%d\n" % os.getpid())
        keeper = [
            *request["keeper"],
            str(status),
            request["grace"],
            "",
            "--adopt",
            str(pid),
            str(gate_holder),
        ]
        os.execv(keeper[0], keeper)
    connection.close()
    for descriptor in (orders, status, gate_holder):
        os.close(descriptor)
    if not os.read(gate, 1):  # The keeper did not start.
        os._exit(1)
    os.close(gate)


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv[1]))
    if os.fork():  # Ray ends all that descends from a job, and other jobs' programs will descend from us.
        os._exit(0)
    del sys.path[0]
    os.chdir("/")
    path, variables = list(sys.path), dict(os.environ)
    preloaded = _preload(sys.argv[2:])
    connection = _serve(listener)
    pipes = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile("rb") as lines:
        request = json.loads(lines.readline())
    program = Program(request, preloaded, variables, [entry for entry in sys.path if entry not in path])
    if program.finds_other_modules():
        os._exit(0)
    _fork_under_keeper(request, connection, pipes)
    program.run()


if __name__ == "__main__":
    main()
