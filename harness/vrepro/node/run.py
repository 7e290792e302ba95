"""One run on the node: build, serve, steps, evidence."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Protocol

from vrepro.builds import Build, prepare_build
from vrepro.builds.cache import Cache
from vrepro.diagnose import Cause
from vrepro.errors import EmulationError, Origin, RunCancelledError, UnfitNodeError, UntestableError
from vrepro.node.health.before_run import check_launch, check_node, note_outcome
from vrepro.node.health.hardware import GpuAllocation, allocate_gpus, hardware_of
from vrepro.node.health.monitors import Monitors
from vrepro.node.job.channel import Channel
from vrepro.node.job.conditions import meets
from vrepro.node.job.executed import recording, recording_lines, send_record
from vrepro.node.job.next_builds import preparing
from vrepro.node.job.spec import JobSpec, blank_evidence
from vrepro.node.job.step_context import NodeStepContext
from vrepro.node.models.served import served_model
from vrepro.node.server.events import apply_events, bundled_note, memory_fault, read_events
from vrepro.node.server.knobs import overridden_flags, replaced_variables, settings_in, unknown_variables
from vrepro.node.server.launch import Launch, plan_launch, verify_build
from vrepro.node.server.missing_modules import MissingModules
from vrepro.node.server.server import Server
from vrepro.node.server.work import count_work
from vrepro.process.scratch import scratch_folder
from vrepro.records import Evidence, Failure, Phase, StepRecord
from vrepro.scenario import Scenario
from vrepro.scenario.secrets import masked
from vrepro.steps import Step
from vrepro.steps.base import ServerHandle
from vrepro.steps.failures import FailedError

_COUNTERS = {"cached_tokens": "vllm:prefix_cache_hits_total", "preemptions": "vllm:num_preemptions_total"}


class Target(ServerHandle, Protocol):
    """What a step talks to."""

    async def counter(self, name: str) -> int | None: ...

    def take_batches(self) -> list[tuple[int, int]]: ...


class NodeRun:
    """Of one server on one node. `node/parts/` builds on it for several."""

    def __init__(self, scenario: Scenario, job_spec: JobSpec, channel: Channel) -> None:
        self.why_stopped: UntestableError = RunCancelledError("the job was stopped before it finished")
        self._scenario = scenario
        self._job_spec = job_spec
        self._allocation: GpuAllocation | None = None
        self._channel = channel
        self._evidence = blank_evidence(scenario)
        self._at: Phase | str = Phase.CHECKS
        self._server: Server | None = None
        self._modules: MissingModules | None = None

    async def run(self) -> Evidence:
        evidence = self._evidence
        with contextlib.ExitStack() as cleanup:
            try:
                await self._run(cleanup)
            except FailedError as error:
                evidence.failure = self._failure_of(error.cause)
                evidence.other_failures = list(map(self._failure_of, error.others))
            except UntestableError as error:
                evidence.failure = Failure.untestable(error, self._at)
            except asyncio.CancelledError:
                evidence.failure = Failure.untestable(self.why_stopped, self._at)
            except OSError as error:
                evidence.failure = Failure.untestable(
                    UnfitNodeError(f"{error}; run `vrepro doctor`"), self._at
                )
        evidence.ignored |= replaced_variables(self._scenario, evidence.env) if evidence.env else {}
        if self._scenario.backend == "bundled" and evidence.env:
            evidence.hardware.unchecked.append(bundled_note(evidence))
        if self._allocation:
            note_outcome(evidence.failure, self._allocation)
        if failure := evidence.failure:
            for record in evidence.steps:
                if failure.is_in_step(record.name):
                    record.verdict = "untestable" if failure.kind == "environment" else "fail"
        return evidence

    def _failure_of(self, cause: Cause) -> Failure:
        judged = self._modules.judge(cause) if self._modules else cause
        is_emulated = judged is not cause and self._evidence.hardware.gpu != "real"
        return Failure.of(judged, self._at, Origin.EMULATION if is_emulated else Origin.BUILD)

    def _enter(self, at: Phase | str, detail: str = "") -> None:
        self._at = at
        self._channel.phase(at, detail)

    async def _run(self, cleanup: contextlib.ExitStack) -> None:
        self._enter(Phase.CHECKS)
        if self._scenario.dry and self._scenario.backend == "bundled":
            raise EmulationError(
                "a dry run skips the kernels that make up the bundled backend; use --backend upstream"
            )
        allocation = self._allocation = self._allocate()
        self._evidence.hardware = hardware_of(allocation, memory_check=self._scenario.memory_check)
        scratch = cleanup.enter_context(scratch_folder())
        await check_node(self._scenario, allocation, scratch, self._channel)
        self._enter(Phase.BUILD)
        cache = cleanup.enter_context(Cache(lambda detail: self._enter(Phase.BUILD, detail)))
        launch = self._prepare(allocation, cache, scratch)
        self._evidence.hardware.unchecked += await check_launch(launch, allocation, self._channel)
        model = self._model(launch.build, cache) if self._scenario.needs_server else ""
        cleanup.callback(apply_events, launch.events, self._evidence)
        launch = self._following_hints(launch, allocation, cleanup)
        cleanup.enter_context(self._monitors(allocation))
        await self._serve(model, launch, cleanup)

    def _allocate(self) -> GpuAllocation:
        return allocate_gpus(self._scenario)

    def _monitors(self, allocation: GpuAllocation) -> contextlib.AbstractContextManager[object]:
        return Monitors(allocation, self._channel)

    async def _serve(self, model: str, launch: Launch, cleanup: contextlib.ExitStack) -> None:
        for record, step in zip(self._evidence.steps, self._scenario.named_steps.values(), strict=True):
            if step.action.needs_server and not self._server:
                await self._boot(model, launch, cleanup)
            await self._run_step(step, record, launch)
        if self._server and (cause := self._server.log.diagnosis().cause):
            raise FailedError(cause)
        if self._server and self._scenario.dry and not self._scenario.dry.compile:
            self._enter("counting work")
            await count_work(self._server, launch.events, self._channel, self._evidence)

    def _prepare(self, allocation: GpuAllocation, cache: Cache, scratch: Path) -> Launch:
        scenario, evidence = self._scenario, self._evidence
        patches = list(map(Path, scenario.patches))
        build = prepare_build(
            scenario.build,
            patches,
            cache,
            on_amd=allocation.on_amd,
            aiter=scenario.aiter,
            env=scenario.env,
            packages=scenario.packages,
        )
        self._channel.aliases = build.aliases
        scenario = self._scenario = self._adapted_to(build, cache)
        launch = plan_launch(scenario, build, allocation, cache, scratch)
        evidence.build = verify_build(launch)
        evidence.env, evidence.emulation = launch.recorded_env(scenario), launch.emulation
        self._modules = launch.modules
        evidence.hardware.unchecked += [*build.unchecked, *launch.modules.unchecked()]
        evidence.deviations += launch.deviations
        evidence.ignored |= unknown_variables(list(scenario.env), build.package)
        return launch

    def _following_hints(
        self, launch: Launch, allocation: GpuAllocation, cleanup: contextlib.ExitStack
    ) -> Launch:
        hints, scenario = self._job_spec.hints, self._scenario
        is_timed = hints.is_timed or scenario.is_timed
        if hints.records_lines and not is_timed:
            launch = cleanup.enter_context(recording_lines(launch, self._channel))
        elif hints.records_executed:
            is_on_cpu = bool(allocation.described) and not allocation.ids
            compiles = bool(scenario.dry and scenario.dry.compile)
            launch = recording(launch, functions=is_on_cpu and not compiles and not is_timed)
            cleanup.callback(send_record, launch, self._channel)
        if not is_timed:
            cleanup.enter_context(preparing(hints.next_builds))
        return launch

    def _adapted_to(self, build: Build, cache: Cache) -> Scenario:
        evidence = self._evidence
        for when in dict.fromkeys(rule.when for rule in self._scenario.by_version):
            if holds := meets(build, when):
                evidence.by_version.append(when)
            elif holds is None:
                why = "this build has no tags or no history to check it against"
                evidence.hardware.unchecked.append(f"Skipped the by_version rule '{when}': {why}.")
        scenario = self._scenario.with_rules(evidence.by_version)
        evidence.flags = masked(scenario.flags)
        return scenario

    def _model(self, build: Build, cache: Cache) -> str:
        model = served_model(self._scenario, build, cache, stands_in=self._job_spec.stands_in)
        self._scenario, self._evidence.flags = model.scenario, masked(model.scenario.flags)
        self._evidence.deviations += model.deviations
        self._evidence.fixtures = model.weights
        return model.path

    def _start_server(self, model: str, launch: Launch) -> Server:
        return Server(self._scenario, model, launch, self._channel)

    async def _ready(self, server: Server) -> None:
        await server.ready()

    def _target(self, step: Step) -> Target | None:
        return self._server

    async def _boot(self, model: str, launch: Launch, cleanup: contextlib.ExitStack) -> None:
        self._enter(Phase.BOOT, f"vLLM {self._evidence.build.version}")
        server = self._server = self._start_server(model, launch)
        started = time.monotonic()
        cleanup.callback(self._stop, server)
        self._evidence.command = server.command
        await server.watchdog.guard(within(self._ready(server), self._scenario.timeouts.boot, "boot"))
        self._evidence.metrics.boot_seconds = round(time.monotonic() - started, 2)
        engines = await server.watchdog.guard(server.cache_settings())
        sizes = [engine.get("kv_cache_size_tokens", "") for engine in engines]
        self._evidence.metrics.kv_cache_tokens = min(map(int, filter(str.isdecimal, sizes)), default=None)
        in_effect = settings_in(server.log.settings_said) | (engines[0] if engines else {})
        self._evidence.ignored |= overridden_flags(self._scenario.flags, in_effect)

    async def _run_step(self, step: Step, record: StepRecord, launch: Launch) -> None:
        self._enter(record.name)
        server, target = self._server, self._target(step)
        baseline = self._job_spec.baselines.get(self._evidence.hardware.key, {}).get(record.name, {})
        context = NodeStepContext(
            record.name,
            self._scenario,
            launch,
            self._channel,
            target,
            baseline,
            self._evidence.build.python or "",
        )
        work, sends_traffic = step.action.run(context), step.action.sends_traffic
        started = time.monotonic()
        try:
            if target and sends_traffic:
                work = within(
                    _with_engine_metrics(work, target, record), self._scenario.timeouts.step, "step"
                )
            await (server.watchdog.guard(work, expect_progress=sends_traffic) if server else work)
            if fault := memory_fault(read_events(launch.events)):  # whose error was swallowed
                raise FailedError(fault)
            record.verdict = "pass"
        finally:
            record.seconds = round(time.monotonic() - started, 2)
            record.metrics |= context.metrics.model_dump(exclude_unset=True)

    def _stop(self, server: Server) -> None:
        self._channel.phase(Phase.STOP)
        server.stop(gracefully=self._evidence.failure is None)
        facts, metrics = server.log.diagnosis().facts, self._evidence.metrics
        metrics.kv_cache_gib = facts.kv_cache_gib
        metrics.kv_cache_tokens = metrics.kv_cache_tokens or facts.kv_cache_tokens
        metrics.memory_faults = facts.memory_faults
        metrics.memory_faults_by_rank = facts.memory_faults_by_rank
        metrics.graphs_by_mode = facts.graphs
        metrics.graphs_captured = sum(facts.graphs.values())
        if facts.late_kernels is not None:
            metrics.late_kernels = dict.fromkeys(facts.late_kernels, "serving")
            metrics.late_compiles = len(facts.late_kernels)
        self._evidence.backends = facts.backends


async def within(work: Coroutine[Any, Any, None], seconds: float, key: str) -> None:
    """Running out of time is untestable and not a failure, since stalls have their own detector."""
    try:
        await asyncio.wait_for(work, seconds)
    except TimeoutError:
        raise UntestableError(
            f"the {key} had not finished after {seconds:g} s; raise 'timeouts.{key}'"
        ) from None


async def _with_engine_metrics(work: Coroutine[Any, Any, None], server: Target, record: StepRecord) -> None:
    """Adds what the engine itself says that it did during `work`."""
    with contextlib.closing(work):
        before = {metric: await server.counter(name) for metric, name in _COUNTERS.items()}
        server.take_batches()
        await work
    for metric, start in before.items():
        if start is not None and (end := await server.counter(_COUNTERS[metric])) is not None:
            record.metrics[metric] = end - start
    if batches := server.take_batches():
        chunks = [prompt_tokens for prompt_tokens, _ in batches if prompt_tokens]
        record.metrics["chunks"] = chunks[:100]
        record.metrics["largest_chunk"] = max(chunks, default=0)
        record.metrics["mixed_batches"] = sum(1 for batch in batches if all(batch))
