"""A `vllm serve` that we started: its command and its readiness."""

import asyncio
import contextlib
import socket
from typing import Any

import psutil

from vrepro.node.job.channel import Channel
from vrepro.node.server.endpoint import Endpoint, api_key_of
from vrepro.node.server.launch import Launch
from vrepro.node.server.log import SERVER_LOG, Log
from vrepro.node.server.watchdog import Watchdog
from vrepro.process.ports import free_ports
from vrepro.scenario import Scenario
from vrepro.scenario.wiring import LOOPBACK
from vrepro.syntax.flags import to_arguments


def serve_command(python: str, model: str, flags: dict[str, Any]) -> list[str]:
    return [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *to_arguments(flags)]


class Server(Endpoint):
    def __init__(
        self,
        scenario: Scenario,
        model: str,
        launch: Launch,
        channel: Channel,
        *,
        host: str = LOOPBACK,
        log: str = SERVER_LOG,
    ) -> None:
        defaults = {"port": free_ports(1)[0], **launch.lifted_limits(scenario)}
        # Our host whatever a pasted command said: nothing but this run is to reach the server.
        flags: dict[str, Any] = defaults | scenario.flags | {"host": host}
        self.flags, self._host, self._port = flags, host, int(flags["port"])
        super().__init__(f"http://{host}:{self._port}", api_key_of(flags, launch.env), model)
        self.command = serve_command(str(launch.build.python), model, flags)
        self.log = Log(log, channel)
        self.tree = launch.start(self.command, self.log.feed, launch.env, launch.scratch)
        self.watchdog = Watchdog(
            self.tree, self.log, channel, scenario.timeouts.stall, is_dry=bool(scenario.dry)
        )

    @property
    def chunk_tokens(self) -> int | None:
        return self.log.diagnosis().facts.chunk_tokens

    def note_progress(self) -> None:
        self.watchdog.stalls.note_progress()

    def take_batches(self) -> list[tuple[int, int]]:
        return self.log.take_batches()

    async def ready(self) -> None:
        while not await self._answers():
            await asyncio.sleep(0.1)
        self.watchdog.note_members()

    async def _answers(self) -> bool:
        with socket.socket() as probe:
            probe.settimeout(1)
            if probe.connect_ex((self._host, self._port)) or not self._owns_port():
                return False
        return await self.find_model()

    def _owns_port(self) -> bool:
        """False if another process had taken the port, and is the one that answers."""
        for process in self.tree.processes():
            with contextlib.suppress(psutil.Error):
                listening = (link for link in process.net_connections("tcp") if link.status == "LISTEN")
                if any(link.laddr and link.laddr.port == self._port for link in listening):
                    return True
        return False

    def stop(self, *, gracefully: bool) -> None:
        if gracefully:
            self.tree.stop()
        else:
            self.tree.stop(grace=0.3)
        self.log.close()
