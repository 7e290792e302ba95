"""`vrepro serve`: a scenario's server on this machine, with no Ray job, no steps and no result."""

import asyncio
import contextlib
import math
import os
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vrepro.builds import prepare_build
from vrepro.builds.cache import Cache
from vrepro.diagnose import Cause
from vrepro.node.health.hardware import allocate_gpus, hardware_of
from vrepro.node.job.channel import Channel
from vrepro.node.job.conditions import meets
from vrepro.node.models.served import served_model
from vrepro.node.server.launch import Launch, plan_launch, verify_build
from vrepro.node.server.server import Server
from vrepro.process.scratch import scratch_folder
from vrepro.scenario import Scenario
from vrepro.scenario.secrets import secret_values
from vrepro.steps.failures import FailedError
from vrepro_backends import debugger

# A worker that waits at a prompt must not be taken for dead.
_PATIENCE = dict.fromkeys(("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "VLLM_ENGINE_READY_TIMEOUT_S"), "86400")
_A_DAY = 86400


class _Terminal(Channel):
    """Shows the server's log, and lends the keyboard to one `breakpoint()` at a time."""

    def _send(self, **frame: object) -> None:
        pass

    def write(self, file: str, text: str) -> None:
        print(self.cleared(text).encode(errors="replace").decode(), end="", file=sys.stderr, flush=True)

    def answer_prompts(self, listener: socket.socket) -> None:
        # Unbuffered, since Python cannot exit while a thread waits inside `sys.stdin`.
        keyboard = os.fdopen(0, "rb", buffering=0, closefd=False)
        while listener.fileno() >= 0:
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                while said := connection.recv(1 << 16).decode(errors="replace"):
                    self.write("", said.replace(debugger.WANTS_LINE, ""))
                    if said.endswith(debugger.WANTS_LINE):
                        connection.sendall(keyboard.readline() or b"continue\n")


def _with_debugger(launch: Launch, terminal: _Terminal, cleanup: contextlib.ExitStack) -> Launch:
    listener, address = cleanup.enter_context(socket.socket(socket.AF_UNIX)), str(launch.scratch / "pdb")
    listener.bind(address)
    listener.listen()
    threading.Thread(target=terminal.answer_prompts, args=[listener], daemon=True).start()
    hook = {"PYTHONBREAKPOINT": f"{debugger.__name__}.set_trace"}  # The user's own debugger prevails.
    return replace(launch, env=hook | launch.env | _PATIENCE | {debugger.VARIABLE: address})


async def _until_down(server: Server, on_ready: Callable[[], object]) -> None:
    await server.watchdog.guard(server.ready(), expect_progress=False)
    on_ready()
    await server.watchdog.guard(asyncio.sleep(math.inf), expect_progress=False)


def serve(
    scenario: Scenario, *, stands_in: bool, say: Callable[[str], object], on_ready: Callable[[Server], object]
) -> Cause:
    """Returns only if the server goes down, with the cause."""
    allocation = allocate_gpus(scenario)
    say(f"GPU: {hardware_of(allocation)}")
    with contextlib.ExitStack() as cleanup:
        cache, scratch = cleanup.enter_context(Cache(say)), cleanup.enter_context(scratch_folder())
        build = prepare_build(
            scenario.build,
            list(map(Path, scenario.patches)),
            cache,
            on_amd=allocation.on_amd,
            aiter=scenario.aiter,
            env=scenario.env,
            packages=scenario.packages,
        )
        scenario = scenario.with_rules([rule.when for rule in scenario.by_version if meets(build, rule.when)])
        scenario = scenario.model_copy(
            update={"timeouts": scenario.timeouts.model_copy(update={"stall": _A_DAY})}
        )
        secrets = [*secret_values(dict(os.environ)), *secret_values(scenario.to_document())]
        terminal = _Terminal(sys.stderr.buffer, secrets)
        terminal.aliases = build.aliases
        launch = plan_launch(scenario, build, allocation, cache, scratch)
        say(f"vLLM {verify_build(launch)}")
        model = served_model(scenario, build, cache, stands_in=stands_in)
        server = Server(model.scenario, model.path, _with_debugger(launch, terminal, cleanup), terminal)
        cleanup.callback(server.stop, gracefully=True)
        try:
            asyncio.run(_until_down(server, lambda: on_ready(server)))
        except FailedError as error:
            return launch.modules.judge(error.cause)
    raise AssertionError("the watchdog returned while the server was up")
