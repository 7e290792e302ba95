"""The real `vllm-router`, in front of a run's servers."""

import asyncio
import contextlib
import re
import sys

import httpx

from vrepro.errors import UntestableError
from vrepro.node.job.channel import Channel
from vrepro.node.parts.connectors import router_folder
from vrepro.node.server.launch import Launch
from vrepro.node.server.log import Log
from vrepro.process.tree import ProcessTree
from vrepro.scenario.wiring import ROUTER_MODULE, Wiring
from vrepro.steps.failures import ending

ROUTER_LOG = "router.log"
_SECONDS_TO_START = 120
# The pinned router tells only in its log which of MoRI-IO's servers have registered.
_REGISTRY = re.compile(rb"(Add|Remove) (?:Prefill|Decode) \[HTTP:([^,]+),")


class Router:
    def __init__(self, wiring: Wiring, api_key: str, launch: Launch, channel: Channel) -> None:
        self._wiring, self._log = wiring, Log(ROUTER_LOG, channel)
        self._registered: set[bytes] = set()
        self._unfinished = b""
        self.has_dropped_a_server = False
        arguments = [*wiring.router_arguments(), *(["--api-key", api_key] if api_key else [])]
        # It sees neither the build's packages nor ours, and no proxy.
        env = {"PYTHONPATH": str(router_folder(launch.cache)), "PYTHONUNBUFFERED": "1", "NO_COLOR": "1"}
        command = [sys.executable, "-S", "-P", "-m", ROUTER_MODULE, *arguments]
        self._tree = ProcessTree(command, self._feed, env=env, cwd=launch.scratch)

    def _feed(self, chunk: bytes) -> None:
        self._log.feed(chunk)
        lines, _, self._unfinished = (self._unfinished + chunk).rpartition(b"\n")
        for verb, address in _REGISTRY.findall(lines):
            self._registered.add(address)
            self.has_dropped_a_server |= verb == b"Remove"

    def _knows_all_servers(self) -> bool:
        transfer = self._wiring.scenario.transfer
        return (
            not transfer or transfer.connector != "moriio" or len(self._registered) >= len(self._wiring.heads)
        )

    def require_alive(self) -> None:
        if (code := self._tree.wait()) is not None:
            raise UntestableError(
                f"vllm-router {ending(code)}; see {ROUTER_LOG}, and check 'transfer.router'\n"
                f"{self._log.last_lines}"
            )

    async def ready(self) -> None:
        """Call it once the servers are ready."""
        async with httpx.AsyncClient(base_url=self._wiring.router_url, trust_env=False) as client:
            for _ in range(10 * _SECONDS_TO_START):
                with contextlib.suppress(httpx.HTTPError):
                    if self._knows_all_servers() and (await client.get("/health")).is_success:
                        return
                await asyncio.sleep(0.1)
        raise UntestableError(
            f"vllm-router did not find the servers; see {ROUTER_LOG}\n{self._log.last_lines}"
        )

    def stop(self) -> None:
        self._tree.stop(grace=0)
        self._log.close()
