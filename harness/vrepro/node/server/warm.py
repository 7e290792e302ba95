"""Starts a program as a fork of a parent that has imported vLLM's large dependencies.

The parent is `vrepro_backends.warm.parent`. It outlives the job that started it, and ends when it is idle.
"""

import contextlib
import json
import os
import platform
import re
import socket
import struct
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from vrepro.builds import Build
from vrepro.digests import digest
from vrepro.errors import UntestableError
from vrepro.node.health.hardware import GpuAllocation
from vrepro.paths import BACKENDS_PACKAGE
from vrepro.process.forked_tree import ForkedTree
from vrepro.process.tools import run_tool
from vrepro.process.tree import ProcessTree
from vrepro.scenario import Scenario

MODULES = (
    "torch",
    "triton",
    "torch._inductor.standalone_compile",
    "torch._dynamo",
    "torch.distributed._functional_collectives",
    "transformers",
    "transformers.models.auto.image_processing_auto",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "aiohttp",
    "fastapi",
    "openai.types.chat",
    "openai.types.responses",
    "requests",
    "uvicorn",
    "zmq",
)
_FOLDERS = ("TMPDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
# These may differ between the programs of one parent. Any other variable gets a parent of its own.
_OWN_VARIABLES = rf"(VLLM|VREPRO|AITER)_|({'|'.join(_FOLDERS)}|PYTHONPATH|(OLD)?PWD|_)$"
_AS_STARTED = "import json, os, sys; print(json.dumps([dict(os.environ), sys.path]))"
_SECONDS_TO_IMPORT = 600
DEVIATION = (
    "It started warm: torch, Triton, transformers and other libraries were imported beforehand, "
    "which its times leave out."
)


def may_start_warm(scenario: Scenario, build: Build, allocation: GpuAllocation) -> bool:
    """A GPU's driver does not survive a fork, and torch.compile sets itself up as it is imported."""
    is_on_cpu = bool(allocation.described) and not allocation.ids and not build.container
    compiles = bool(scenario.dry and scenario.dry.compile)
    return is_on_cpu and not compiles and not scenario.is_timed and scenario.jit_cache == "warm"


@dataclass
class WarmStarts:
    search: str
    """Only the runs of one search share a parent."""
    scratch: Path
    modules: Sequence[str] = MODULES
    _trees: list[ProcessTree] = field(default_factory=list)

    @property
    def was_used(self) -> bool:
        return bool(self._trees)

    def processes(self) -> list[psutil.Process]:
        """They do not descend from the job."""
        return [process for tree in self._trees for process in tree.processes()]

    @property
    def _refusal(self) -> Path:
        return self.scratch / "warm-start-refused"

    def refusal(self) -> str | None:
        """What a program did before an import that the parent had not done. The run must then start cold."""
        return self._refusal.read_text().partition("\n")[0] if self._refusal.exists() else None

    def start(
        self, command: Sequence[str], on_output: Callable[[bytes], object], env: Mapping[str, str], cwd: Path
    ) -> ProcessTree | None:
        """None if it must start cold."""
        python, *arguments = command
        options = [arguments.pop(0)] if arguments[:1] == ["-P"] else []
        if not arguments or not (arguments[0] == "-m" or arguments[0].endswith(".py")):
            return None
        try:
            # The described GPU sets variables as Python starts.
            quiet = {name: value for name, value in env.items() if name != "VREPRO_EVENTS"}
            said = run_tool([python, "-P", "-c", _AS_STARTED], "start Python", env=quiet, cwd=cwd)
            variables, path = json.loads(said.splitlines()[-1])
            first = cwd if arguments[0] == "-m" else (cwd / arguments[0]).resolve().parent
            request = {
                "command": list(command),
                "arguments": arguments,
                "env": dict(env),
                "cwd": str(cwd),
                "path": path if options else [str(first), *path],
                "own_variables": _OWN_VARIABLES,
                "folders": _FOLDERS,
                "refusal": str(self._refusal),
            }
            shared = {name: value for name, value in variables.items() if not re.match(_OWN_VARIABLES, name)}
            tree = ForkedTree(self._connect(python, shared, env), request, on_output)
        except (UntestableError, OSError):
            return None
        self._trees.append(tree)
        return tree

    def _connect(self, python: str, variables: dict[str, str], env: Mapping[str, str]) -> socket.socket:
        # Containers may share a network, and so these names. torch counts the cores as it is imported.
        node = [platform.node(), str(Path("/proc/self/ns/mnt").readlink()), str(os.sched_getaffinity(0))]
        key = digest([self.search, python, *node, *self.modules, json.dumps(variables, sort_keys=True)])
        address = f"\0vrepro-warm-{key}"
        folders = {name: env[name] for name in _FOLDERS if name in env}  # Imports would litter in /tmp.
        with socket.socket(socket.AF_UNIX) as listener, contextlib.suppress(OSError):  # Else one is there.
            listener.bind(address)
            listener.listen()
            subprocess.run(
                [python, "-m", "vrepro_backends.warm.parent", str(listener.fileno()), *self.modules],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": variables.get("PATH", os.defpath)} | variables | folders,
                cwd=BACKENDS_PACKAGE.parent,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                check=False,
            )
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(address)
            connection.settimeout(_SECONDS_TO_IMPORT)
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
            if struct.unpack("3i", peer)[1] != os.getuid():
                raise PermissionError("another user listens there")
            undo.pop_all()
        return connection
