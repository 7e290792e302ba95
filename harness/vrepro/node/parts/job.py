"""Runs the parts that one Ray job holds, and checks beforehand that it could."""

import asyncio
import platform
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from vrepro.builds import prepare_build
from vrepro.builds.cache import Cache
from vrepro.errors import RunCancelledError, UntestableError
from vrepro.gpus import local_gpus
from vrepro.node.health.hardware import GpuAllocation, allocate_gpus
from vrepro.node.job.channel import Channel
from vrepro.node.job.spec import JobSpec, Team, TeamNode, blank_evidence
from vrepro.node.parts import network
from vrepro.node.parts.board import Board
from vrepro.node.parts.connectors import require_connector, router_folder
from vrepro.node.parts.evidence import joined
from vrepro.node.parts.lead_run import LeadRun
from vrepro.node.parts.part_run import PartBase, PartRun, Shared
from vrepro.node.server.launch import Launch
from vrepro.node.server.server import Server
from vrepro.process.scratch import scratch_folder
from vrepro.records import Evidence, Failure, Phase
from vrepro.scenario import Scenario
from vrepro.scenario.parts import Part, needs_by_job, parts_of
from vrepro.scenario.wiring import transfer_config
from vrepro.syntax.flags import world_size
from vrepro_backends.reference.protocol import SERVER_VARIABLE

_DRY = "Each server ran alone, with its connector's settings but no router and no transfer."


def _team_of(job_spec: JobSpec) -> Team:
    return job_spec.team or Team(nodes=[TeamNode(name=platform.node())])


class DryPartRun(PartBase):
    def _start_server(self, model: str, launch: Launch) -> Server:
        scenario = self._scenario
        if scenario.transfer:
            config = transfer_config(scenario.transfer, self._part.role, {})
            scenario = scenario.model_copy(update={"flags": scenario.flags | {"kv-transfer-config": config}})
            launch = replace(launch, env=launch.env | {SERVER_VARIABLE: self._part.server})
        self._evidence.hardware.unchecked.append(_DRY)
        return Server(scenario, model, launch, self._channel, log=self._log_name)


class PartsJob:
    """Has the interface of a `NodeRun`."""

    def __init__(self, scenario: Scenario, job_spec: JobSpec, channel: Channel) -> None:
        self.why_stopped: UntestableError = RunCancelledError("the job was stopped before it finished")
        self._scenario, self._job_spec, self._channel = scenario, job_spec, channel
        self._parts, self._team = parts_of(scenario), _team_of(job_spec)
        self._own = [at for at, part in enumerate(self._parts) if part.job == self._team.job]

    @cached_property
    def _granted(self) -> GpuAllocation:
        needs = needs_by_job(self._scenario)[self._team.job]
        return allocate_gpus(self._scenario.model_copy(update={"needs": needs}))

    def _allocation(self, part: Part | None) -> GpuAllocation:
        """The part's share of the job's GPUs, or all of them."""
        own, granted = [self._parts[at] for at in self._own], self._granted
        if not part:
            return granted
        first, count = (
            sum(one.scenario.needs.gpus for one in own[: own.index(part)]),
            part.scenario.needs.gpus,
        )
        if part.scenario.needs.nodes > 1:  # vLLM finds a rank's node by dividing by the GPUs that it sees.
            count = min(count, world_size(part.scenario.flags) // part.scenario.needs.nodes)
        ids, declared = (names[first : first + count] for names in (granted.ids, granted.declared))
        if not (ids or declared):
            return allocate_gpus(part.scenario)
        return replace(granted, gpus=replace(granted.gpus, count=len(ids)), ids=ids, declared=declared)

    async def run(self) -> Evidence:
        with scratch_folder() as folder:
            known = (self._scenario, self._parts, self._team, Board(self._parts, self._team), self._job_spec)
            return await self._run(Shared(*known, self._channel, self._allocation, {}, folder))

    async def _run(self, shared: Shared) -> Evidence:
        if shared.scenario.dry:
            found: list[Evidence] = []
            while len(found) < len(self._own) and not (found and found[-1].failure):
                found += await self._together([DryPartRun(shared, len(found))])
            return joined(found)
        with shared.board.mirrored(shared.folder):
            return joined(
                await self._together([PartRun(shared, at) if at else LeadRun(shared) for at in self._own])
            )

    async def _together(self, runs: list[PartBase]) -> list[Evidence]:
        tasks = [asyncio.ensure_future(run.run()) for run in runs]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        except asyncio.CancelledError:
            for run, task in zip(runs, tasks, strict=True):
                run.why_stopped = self.why_stopped
                task.cancel()
        return list(await asyncio.gather(*tasks))


def check_ahead(scenario: Scenario, job_spec: JobSpec, channel: Channel) -> Evidence:
    """In a job that holds no GPU: prepares the build, and refuses what could not run here."""
    team, on_amd = _team_of(job_spec), local_gpus().vendor == "amd"
    node, patches = team.nodes[team.job], list(map(Path, scenario.patches))
    evidence, parts = blank_evidence(scenario), [part for part in parts_of(scenario) if part.job == team.job]
    channel.phase(Phase.BUILD)
    try:
        with Cache(lambda detail: channel.phase(Phase.BUILD, detail)) as cache:
            build = prepare_build(
                scenario.build,
                patches,
                cache,
                on_amd=on_amd,
                aiter=scenario.aiter,
                env=parts[0].scenario.env,
                packages=scenario.packages,
            )
            evidence.build.id, evidence.build.version = build.id, build.version
            evidence.build.commit, evidence.build.modified = build.commit, build.modified
            require_connector(scenario, build, node, is_described=bool(scenario.describe) and not on_amd)
            if scenario.servers and team.job == 0:
                router_folder(cache)
        address, _ = network.own_address(team)
        for part in parts:
            network.require_free_port(part, address, node.name)
    except UntestableError as error:
        evidence.failure = Failure.untestable(error, Phase.BUILD)
    return evidence
