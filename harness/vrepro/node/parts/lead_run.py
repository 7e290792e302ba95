"""The first part of a run. Besides its own server, it runs the router and the steps."""

import asyncio
import contextlib
from dataclasses import replace

from vrepro.builds import Build
from vrepro.builds.cache import Cache
from vrepro.errors import UntestableError
from vrepro.node.parts.connectors import router_folder
from vrepro.node.parts.front import Front, PromptCounts, transferred_share
from vrepro.node.parts.part_run import PartRun, Shared
from vrepro.node.parts.router import Router
from vrepro.node.run import NodeRun, within
from vrepro.node.server.endpoint import Endpoint, api_key_of
from vrepro.node.server.launch import Launch
from vrepro.node.server.watchdog import ServerFailedError
from vrepro.records import Phase, StepRecord
from vrepro.scenario import Scenario
from vrepro.steps import Step
from vrepro.steps.failures import FailedError
from vrepro_backends.reference.protocol import ROUTER_VARIABLE, TRACE_VARIABLE


class LeadRun(PartRun):
    def __init__(self, shared: Shared) -> None:
        super().__init__(shared, 0)
        self._router: Router | None = None
        self._endpoints: dict[str, Endpoint] = {}

    def _enter(self, at: Phase | str, detail: str = "") -> None:
        NodeRun._enter(self, at, detail)

    def _adapted_to(self, build: Build, cache: Cache) -> Scenario:
        if self._shared.scenario.servers:
            router_folder(cache)  # now, and not while booted servers wait
        return super()._adapted_to(build, cache)

    def _share_progress(self) -> None:
        super()._share_progress()
        if self._router and not self._is_run_over():
            self._router.require_alive()

    async def _work(self, model: str, launch: Launch, cleanup: contextlib.ExitStack) -> None:
        await self._boot(model, launch, cleanup)
        self._state.is_ready = True
        assert self._server
        others = within(self._others_ready(model), self._scenario.timeouts.boot, "boot")
        await self._server.watchdog.guard(others, expect_progress=False)  # Each finds its own stall.
        if self._shared.scenario.servers:
            self._router = Router(self.wiring, self._server.api_key, launch, self._channel)
            cleanup.callback(self._router.stop)
            await self._server.watchdog.guard(self._router.ready(), expect_progress=False)
        self._note_serving()
        launch = replace(launch, env=launch.env | {TRACE_VARIABLE: str(self._shared.folder / "trace")})
        for record, step in zip(self._evidence.steps, self._scenario.named_steps.values(), strict=True):
            self._state.expects_progress, self._state.step = step.action.sends_traffic, record.name
            try:
                await self._run_step(step, record, launch)
            except FailedError as error:
                self._excuse_a_late_heartbeat(error)
                raise

    def _excuse_a_late_heartbeat(self, error: FailedError) -> None:
        """The router forgets a server after seconds of silence, which a CPU that plays a GPU can cause."""
        is_dropped = self._router and self._router.has_dropped_a_server and self._is_described
        if is_dropped and not isinstance(error, ServerFailedError) and error.cause.kind == "python_exception":
            raise UntestableError(
                f"vllm-router dropped a server whose heartbeat was late; run it under less load\n{error}"
            )

    async def _others_ready(self, model: str) -> None:
        assert self._server
        while not all(state.is_ready for state in self._board.states):
            await asyncio.sleep(0.1)
        for head in self.wiring.heads:
            key = api_key_of(head.scenario.flags, head.scenario.env) or self._server.api_key
            endpoint = self._endpoints[head.server] = Endpoint(self.wiring.url(head), key, model)
            while not await endpoint.find_model():
                await asyncio.sleep(0.1)

    def _servers(self, role: str | None) -> list[Endpoint]:
        return [self._endpoints[head.server] for head in self.wiring.heads if head.role == role]

    def _target(self, step: Step) -> Front:
        assert self._server
        parts, started = self._shared.parts, self._shared.servers
        if head := self.wiring.target(step):
            asked = [at for at, part in enumerate(parts) if part.server == head.server]
            url, behind = self.wiring.url(head), [self._endpoints[head.server]]
        else:
            asked, url = list(range(len(parts))), self.wiring.router_url
            behind = self._servers("prefill") or self._servers(None)
        # The batches of only some parts could pass a limit that the others break.
        logs = [started[at].log for at in asked] if started.keys() >= set(asked) else []
        flags = started[asked[0]].flags if asked[0] in started else parts[asked[0]].scenario.flags
        return Front(url, behind, logs, flags, self._server.note_progress)

    async def _run_step(self, step: Step, record: StepRecord, launch: Launch) -> None:
        decoders = [] if step.to else self._servers("decode")
        if not decoders:
            return await super()._run_step(step, record, launch)
        assert self._server
        launch = replace(launch, env=launch.env | {ROUTER_VARIABLE: self.wiring.reference_urls})
        guard, states = self._server.watchdog.guard, self._board.states
        before, lost = await guard(PromptCounts.of(decoders)), sum(one.recomputed_tokens for one in states)
        await super()._run_step(step, record, launch)
        await asyncio.sleep(1 if len(self._shared.team.nodes) > 1 else 0.2)  # for the other parts' counts
        after, lost = (
            await guard(PromptCounts.of(decoders)),
            sum(one.recomputed_tokens for one in states) - lost,
        )
        if before and after and (share := transferred_share(step, after - before, lost)) is not None:
            record.metrics["transferred_share"] = share
            shares = (one.metrics.get("transferred_share", 1) for one in self._evidence.steps)
            self._evidence.metrics.transferred_share = min(shares)
        return None

    async def _before_stop(self) -> None:
        if self._router:
            self._router.stop()
        await super()._before_stop()
