"""One part of a run: it boots its server once all parts can, and ends when any of them does."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vrepro.builds import Build
from vrepro.builds.cache import Cache
from vrepro.diagnose.model import Tier
from vrepro.errors import Origin, UntestableError
from vrepro.node.health.hardware import GpuAllocation
from vrepro.node.health.monitors import Monitors
from vrepro.node.job.channel import Channel
from vrepro.node.job.spec import JobSpec, Team, require_one_build
from vrepro.node.parts import network
from vrepro.node.parts.board import Board, PartState
from vrepro.node.parts.connectors import NIXL_SITE, nixl_folder, require_connector
from vrepro.node.parts.evidence import OF_A_STEP, as_part, located, precedence
from vrepro.node.run import NodeRun
from vrepro.node.server.launch import Launch
from vrepro.node.server.server import Server
from vrepro.node.server.watchdog import ServerFailedError
from vrepro.records import Evidence, Phase
from vrepro.scenario import Scenario
from vrepro.scenario.miniature import fitted
from vrepro.scenario.parts import Part, widest
from vrepro.scenario.secrets import masked
from vrepro.scenario.wiring import Place, Wiring, can_trace, ports_needed, variables
from vrepro.syntax.flags import world_size
from vrepro_backends.reference.protocol import TRACE_VARIABLE

_POLL_SECONDS = 0.1
_SECONDS_TO_SHOW = 3  # A cause can print after its victims, and on another node.
_SECONDS_FOR_DECODERS = 10


@dataclass(frozen=True)
class Shared:
    """What the parts of one job have in common."""

    scenario: Scenario
    parts: Sequence[Part]
    team: Team
    board: Board
    job_spec: JobSpec
    channel: Channel
    allocation: Callable[[Part | None], GpuAllocation]
    servers: dict[int, Server]
    """Those that this job has started, by part."""
    folder: Path


class PartBase(NodeRun):
    """Runs its part alone, as a dry run does."""

    def __init__(self, shared: Shared, index: int) -> None:
        self._shared, self._index, self._part = shared, index, shared.parts[index]
        super().__init__(self._part.scenario, shared.job_spec, shared.channel)
        self._node = shared.team.nodes[shared.team.job]
        self._suffix = re.sub(r"[^\w.-]", "_", f"-{self._node.name}")
        self._log_name = f"{self._part.server}{self._suffix}.log"
        self._tier: int = Tier.ROOT
        self._order = 0

    async def run(self) -> Evidence:
        evidence = await super().run()
        if failure := evidence.failure:
            tier = Tier.ROOT if failure.kind == "gpu_memory_fault" else self._tier
            failure.precedence = precedence(failure, tier, self._order)
            is_its_servers = self._server and tier < OF_A_STEP and failure.origin is Origin.BUILD
            if is_its_servers or failure.origin is Origin.NODE:
                evidence.failure = located(failure, self._part, self._node.name)
        return as_part(evidence, self._shared.scenario, self._part, self._node.name, self._log_name)

    @property
    def _is_described(self) -> bool:
        return bool(self._allocation and self._allocation.described)

    def _allocate(self) -> GpuAllocation:
        return self._shared.allocation(self._part)

    def _monitors(self, allocation: GpuAllocation) -> contextlib.AbstractContextManager[object]:
        """A node's first part watches it for all."""
        if any(part.job == self._part.job for part in self._shared.parts[: self._index]):
            return contextlib.nullcontext()
        return Monitors(self._shared.allocation(None), self._channel, self._suffix if self._index else "")

    def _adapted_to(self, build: Build, cache: Cache) -> Scenario:
        require_connector(self._scenario, build, self._node, is_described=self._is_described)
        return super()._adapted_to(build, cache)


class PartRun(PartBase):
    def __init__(self, shared: Shared, index: int) -> None:
        super().__init__(shared, index)
        self._board = shared.board
        self._ports = contextlib.ExitStack()
        self._added: list[str] = []
        self._place: Place | None = None
        self._wiring: Wiring | None = None
        self._peers_progress, self._progress_told = 0, 0.0

    @property
    def _state(self) -> PartState:
        return self._board.states[self._index]

    @property
    def wiring(self) -> Wiring:
        assert self._wiring
        return self._wiring

    async def run(self) -> Evidence:
        try:
            with self._ports:
                return await super().run()
        finally:
            self._state.is_over = self._state.is_settled = self._state.is_stopped = True

    def _enter(self, at: Phase | str, detail: str = "") -> None:
        """The first part speaks for all."""
        self._at = at

    def _adapted_to(self, build: Build, cache: Cache) -> Scenario:
        scenario, part = super()._adapted_to(build, cache), self._part
        address, interface = network.own_address(self._shared.team)
        network.require_free_port(part, address, self._node.name)
        self._place = Place(address, network.hold_ports(address, ports_needed(part), self._ports))
        env = variables(part, self._place, interface) | scenario.env
        if self._is_described and scenario.transfer and scenario.transfer.connector == "nixl":
            # On real GPUs the build brings its own NIXL.
            self._added = [str(nixl_folder(build, cache))]
            env["PYTHONPATH"] = os.pathsep.join(
                [str(NIXL_SITE), *self._added, *filter(None, [env.get("PYTHONPATH")])]
            )
        return scenario.model_copy(update={"env": env})

    def _model(self, build: Build, cache: Cache) -> str:
        own, self._scenario = (
            self._scenario,
            widest(self._shared.scenario).with_rules(self._evidence.by_version),
        )
        asked = self._scenario.flags
        path = super()._model(build, cache)
        added = {name: value for name, value in self._scenario.flags.items() if name not in asked}
        own, notes = fitted(own)
        self._scenario = own.model_copy(update={"flags": own.flags | added})
        self._evidence.flags = masked(self._scenario.flags)
        self._evidence.deviations += notes
        self._evidence.build.added += self._added
        if world_size(self._scenario.flags) % own.needs.nodes:
            raise UntestableError(
                f"the miniature has too few ranks for {own.needs.nodes} nodes; raise 'miniature.max_ranks'"
            )
        return path

    def _start_server(self, model: str, launch: Launch) -> Server:
        self._ports.close()
        flags = self.wiring.flags(self._part, self._scenario.flags)
        scenario, host = self._scenario.model_copy(update={"flags": flags}), self.wiring.host(self._part)
        if launch.emulation and can_trace(self._shared.parts):
            launch = replace(launch, env=launch.env | {TRACE_VARIABLE: str(self._shared.folder / "trace")})
        server = Server(scenario, model, launch, self._channel, host=host, log=self._log_name)
        self._shared.servers[self._index] = server
        return server

    async def _serve(self, model: str, launch: Launch, cleanup: contextlib.ExitStack) -> None:
        self._tier = OF_A_STEP  # unless the server itself fails
        if not await self._meet(cleanup):
            return
        task = asyncio.ensure_future(self._work(model, launch, cleanup))
        try:
            await self._until(lambda: task.done() or self._is_run_over())
            if not task.done() and self._has_anyone_failed():
                await asyncio.wait([task], timeout=_SECONDS_TO_SHOW)
            error = task.exception() if task.done() else None
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        if error := await self._settle(error):
            raise error

    async def _ready(self, server: Server) -> None:
        """A headless part answers nothing. It is ready when its server's first part is."""
        if self._part.is_head:
            return await server.ready()
        while not self._board.states[self._index - self._part.node_rank].is_ready:
            await asyncio.sleep(_POLL_SECONDS)
        server.log.note_serving()
        return server.watchdog.note_members()

    async def _meet(self, cleanup: contextlib.ExitStack) -> bool:
        """Nothing boots before every part can, so no compile counts against a rendezvous."""
        assert self._place
        state, build = self._state, self._evidence.build
        if len(self._shared.team.nodes) > 1:
            state.probe_port = network.open_probe(self._place.address, cleanup)
        state.build, state.build_name, state.place = build.id, str(build), self._place
        await self._until(lambda: self._is_run_over() or all(one.place for one in self._board.states))
        if self._is_run_over():
            return False
        pairs, nodes = zip(self._shared.parts, self._board.states, strict=True), self._shared.team.nodes
        require_one_build({nodes[part.job].name: (one.build, one.build_name) for part, one in pairs})
        await self._require_links()
        places = [one.place for one in self._board.states if one.place]
        self._wiring = Wiring(self._shared.scenario, self._shared.parts, places)
        return True

    async def _require_links(self) -> None:
        for part, peer in zip(self._shared.parts, self._board.states, strict=True):
            if part.job != self._part.job and peer.place and peer.probe_port and not peer.is_settled:
                why = await asyncio.to_thread(network.why_unreachable, peer.place.address, peer.probe_port)
                if why:
                    raise self._board.lost(part.job, why)

    def _is_run_over(self) -> bool:
        return any(state.is_over for state in self._board.states)

    def _has_anyone_failed(self) -> bool:
        return any(state.has_failed for state in self._board.states)

    async def _until(self, holds: Callable[[], object]) -> None:
        while not holds():
            await asyncio.sleep(_POLL_SECONDS)
            self._board.require_peers()
            self._share_progress()

    def _note_failure(self) -> None:
        if not (self._state.has_failed or self._state.is_settled):
            self._order = sum(one.has_failed for one in self._board.states)
            self._state.has_failed = True

    def _share_progress(self) -> None:
        """A stall is judged over the whole run: an idle prefill server is normal while others work."""
        if not self._server:
            return
        stalls, state = self._server.watchdog.stalls, self._state
        state.recomputed_tokens = self._server.log.recomputed_tokens
        if self._server.watchdog.is_down():
            self._note_failure()
        state.progress += stalls.last_progress > self._progress_told
        peers = sum(one.progress for one in self._board.states) - state.progress
        if peers != self._peers_progress:
            stalls.note_progress()
        self._peers_progress, self._progress_told = peers, stalls.last_progress

    async def _work(self, model: str, launch: Launch, cleanup: contextlib.ExitStack) -> None:
        """Watches the server through the first part's steps, until it is cancelled."""
        await self._boot(model, launch, cleanup)
        self._state.is_ready = True
        while True:
            await self._watch(self._board.states[0].step)

    async def _watch(self, step: str | None) -> None:
        assert self._server
        self._at = step or Phase.BOOT
        if step:
            self._note_serving()

        async def next_step() -> None:
            while self._board.states[0].step == step:
                await asyncio.sleep(_POLL_SECONDS)

        expects = self._board.states[0].expects_progress and bool(step)
        await self._server.watchdog.guard(next_step(), expect_progress=expects)

    def _note_serving(self) -> None:
        assert self._server
        self._server.watchdog.stalls.engines_poll = bool(self._scenario.transfer)

    async def _settle(self, error: BaseException | None) -> BaseException | None:
        """Makes this part's findings while every server still runs, so that none follows from our stop."""
        state, states, server = self._state, self._board.states, self._server
        state.has_stalled = isinstance(error, ServerFailedError) and error.cause.kind == "stall"
        if error:
            self._note_failure()
        state.is_over = True
        if server and not isinstance(error, ServerFailedError):
            cause = await server.watchdog.first_cause(waits=False)
            if not cause and any(one.has_stalled for one in states):
                cause = await server.watchdog.where_it_waits()
            error = ServerFailedError(cause) if cause else error
            if error:
                self._note_failure()
        if isinstance(error, ServerFailedError):
            self._tier = error.cause.tier
            if error.cause.kind == "stall":  # All notice it at once. A decode server has the request.
                self._order = int(self._part.role == "prefill")
        if server and self._has_anyone_failed():
            await server.watchdog.record_stacks()
            await self._require_links()
            self._board.require_no_outage(2 * self._scenario.timeouts.stall)
        state.is_settled = True
        await self._until(lambda: all(one.is_settled for one in states))
        await self._before_stop()
        return error

    async def _before_stop(self) -> None:
        """Decode servers stop first, since they read from the others."""
        parts = self._shared.parts if self._part.role == "prefill" else []
        decoders = [at for at, part in enumerate(parts) if part.role == "decode"]
        states, deadline = self._board.states, time.monotonic() + _SECONDS_FOR_DECODERS
        await self._until(
            lambda: all(states[at].is_stopped for at in decoders) or time.monotonic() > deadline
        )
