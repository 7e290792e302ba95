"""A `vllm serve` that we started: its command, its readiness and its metrics."""

import asyncio
import contextlib
import socket
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vrepro.node.job.channel import Channel
from vrepro.node.server.launch import Launch
from vrepro.node.server.log import Log
from vrepro.node.server.watchdog import Watchdog
from vrepro.process.ports import free_ports
from vrepro.scenario import Scenario
from vrepro.syntax.flags import to_arguments

LOOPBACK = "127.0.0.1"


def serve_command(python: str, model: str, flags: dict[str, Any]) -> list[str]:
    return [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *to_arguments(flags)]


class Server:
    def __init__(self, scenario: Scenario, model: str, launch: Launch, channel: Channel) -> None:
        defaults = {"port": free_ports(1)[0], **launch.lifted_limits(scenario)}
        # Loopback whatever a pasted command said: nothing but this job is to reach the server.
        flags: dict[str, Any] = defaults | scenario.flags | {"host": LOOPBACK}
        self.flags, self._port = flags, int(flags["port"])
        keys = flags.get("api-key") or launch.env.get("VLLM_API_KEY", "")
        self.api_key = str(keys[0] if isinstance(keys, list) else keys)
        self.url = f"http://{LOOPBACK}:{self._port}"
        self.model_name = model
        self.client = httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            timeout=None,  # the watchdog judges slowness
            # A connection that is kept can be closed by the server just as we reuse it.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )
        self.command = serve_command(str(launch.build.python), model, flags)
        self.log = Log("server.log", channel)
        self.tree = launch.start(self.command, self.log.feed, launch.env, launch.scratch)
        self.watchdog = Watchdog(
            self.tree, self.log, channel, scenario.timeouts.stall, is_dry=bool(scenario.dry)
        )

    def note_progress(self) -> None:
        self.watchdog.stalls.note_progress()

    async def ready(self) -> None:
        while not await self._answers():
            await asyncio.sleep(0.1)
        self.watchdog.note_members()

    async def _answers(self) -> bool:
        with socket.socket() as probe:
            probe.settimeout(1)
            if probe.connect_ex((LOOPBACK, self._port)) or not self._owns_port():
                return False
        try:
            response = (await self.client.get("/v1/models")).raise_for_status()
        except httpx.HTTPError:
            return False
        self.model_name = response.json()["data"][0]["id"]
        return True

    def _owns_port(self) -> bool:
        """False if another process had taken the port, and is the one that answers."""
        for process in self.tree.processes():
            with contextlib.suppress(psutil.Error):
                listening = (link for link in process.net_connections("tcp") if link.status == "LISTEN")
                if any(link.laddr and link.laddr.port == self._port for link in listening):
                    return True
        return False

    async def _samples(self, name: str) -> list[Sample]:
        try:
            text = (await self.client.get("/metrics")).raise_for_status().text
        except httpx.HTTPError:
            return []  # not measured; the watchdog says so if the server is down
        lines = "".join(line + "\n" for line in text.splitlines() if line.startswith(name))
        return [sample for family in text_string_to_metric_families(lines) for sample in family.samples]

    async def cache_settings(self) -> list[dict[str, str]]:
        """The cache settings of each engine."""
        return [sample.labels for sample in await self._samples("vllm:cache_config_info")]

    async def cached_tokens(self) -> int | None:
        samples = await self._samples("vllm:prefix_cache_hits_total")
        return int(sum(sample.value for sample in samples)) if samples else None

    def stop(self, *, gracefully: bool) -> None:
        if gracefully:
            self.tree.stop()
        else:
            self.tree.stop(grace=0.3)
        self.log.close()
