"""A command and all that it starts, owned through a keeper process."""

import contextlib
import os
import select
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

from vrepro.errors import UntestableError

_KEEPER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")))
GRACE_SECONDS = 2.0  # well under what a stopped job gets (cluster/cluster.py), to leave time for cleaning up


class ProcessTree:
    """Starts `command`; `on_output` gets its standard output and error, from another thread."""

    def __init__(
        self,
        command: Sequence[str],
        on_output: Callable[[bytes], object],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        removes: Path | None = None,
    ) -> None:
        """The folder `removes` goes when the tree does, also if we are killed."""
        status_read, status_write = os.pipe()
        try:
            self._keeper = subprocess.Popen(
                [*_KEEPER, str(status_write), str(GRACE_SECONDS), str(removes or ""), *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=env,
                cwd=cwd,
                pass_fds=[status_write],
                start_new_session=True,
                bufsize=0,
            )
        except OSError as error:
            os.close(status_read)
            raise UntestableError(f"cannot start {command[0]}: {error.strerror}") from error
        finally:
            os.close(status_write)
        self._status = os.fdopen(status_read, "rb", buffering=0)
        self._exit_code: int | None = None
        self._pump = threading.Thread(target=self._copy_output, args=[on_output], daemon=True)
        self._pump.start()
        pid = self._status.readline()
        if not pid:
            self.stop()
            raise UntestableError(f"cannot start {command[0]}; check that it exists and may be run")
        self.pid = int(pid)

    @property
    def main_pid(self) -> int:
        """Of the process that does the command's work."""
        return self.pid

    def _copy_output(self, on_output: Callable[[bytes], object]) -> None:
        assert self._keeper.stdout
        with self._keeper.stdout as output:
            while chunk := output.read(1 << 16):
                on_output(chunk)

    def wait(self, seconds: float | None = 0) -> int | None:
        """The command's exit code (minus the signal that ended it), or None if it still runs by then."""
        waiting = self._exit_code is None and not self._status.closed
        if waiting and select.select([self._status], [], [], seconds)[0]:
            self._exit_code = int(self._status.readline() or -9)
        return self._exit_code

    def processes(self) -> list[psutil.Process]:
        if self._keeper.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                return psutil.Process(self._keeper.pid).children(recursive=True)
        return []

    def stop(self, grace: float = GRACE_SECONDS) -> None:
        """SIGTERM to all, SIGKILL after `grace` seconds; returns when they are gone and all is read."""
        assert self._keeper.stdin
        if self._keeper.stdin.closed:
            return
        with contextlib.suppress(BrokenPipeError), self._keeper.stdin as orders:
            orders.write(str(grace).encode())
        self._keeper.wait()
        self._pump.join(timeout=10)
        self.wait()
        self._status.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
