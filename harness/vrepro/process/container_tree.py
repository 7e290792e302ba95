"""A process tree whose work is done inside a container, by processes that are the engine's children."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from vrepro.process.enter_container import RUN_VARIABLE, container_name
from vrepro.process.tools import ToolError, run_tool
from vrepro.process.tree import ProcessTree

_SECONDS_TO_REMOVE = 10


class ContainerTree(ProcessTree):
    def __init__(
        self,
        engine: str,
        command: Sequence[str],
        on_output: Callable[[bytes], object],
        env: Mapping[str, str],
        cwd: Path,
    ) -> None:
        self._engine = engine
        self._name: str | None = None
        self._first: psutil.Process | None = None
        super().__init__(command, on_output, env=env, cwd=cwd)
        self._name = container_name(json.loads(env[RUN_VARIABLE])["name"], self.pid)

    def _inside(self) -> list[psutil.Process]:
        """None yet while the container starts, and none where the engine runs in a virtual machine."""
        with contextlib.suppress(ToolError, ValueError, psutil.Error):
            if not self._first and self._name:
                inspect = [self._engine, "container", "inspect", "--format", "{{.State.Pid}}", self._name]
                pid = int(run_tool(inspect, "find the container"))
                self._first = psutil.Process(pid) if pid else None
            return self._first.children(recursive=True) if self._first else []
        return []

    @property
    def main_pid(self) -> int:
        return next((process.pid for process in self._inside()), self.pid)

    def processes(self) -> list[psutil.Process]:
        return self._inside()

    def stop(self, grace: float = _SECONDS_TO_REMOVE) -> None:
        super().stop(max(grace, _SECONDS_TO_REMOVE))
        if self._name:
            with contextlib.suppress(ToolError):  # it is gone already, as a rule
                run_tool([self._engine, "rm", "--force", self._name], "remove the container")
