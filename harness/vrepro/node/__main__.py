"""The job's main program: `python -m vrepro.node ORDER`."""

import asyncio
import base64
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from vrepro.errors import ClusterError
from vrepro.node.health.doctor import examine
from vrepro.node.job.channel import Channel
from vrepro.node.job.lease import LeaseWatch
from vrepro.node.job.spec import (
    JOB_SPEC_FILE,
    LEASE_VARIABLE,
    SECRETS_VARIABLE,
    THREADS_VARIABLE,
    JobSpec,
    blank_evidence,
)
from vrepro.node.models.downloads import download
from vrepro.node.parts.job import PartsJob, check_ahead
from vrepro.node.run import NodeRun
from vrepro.records import Failure, Phase
from vrepro.scenario import Scenario
from vrepro.scenario.files import gather_inputs, with_paths
from vrepro.scenario.parts import has_parts
from vrepro.scenario.secrets import join_secrets, secret_values, secrets_of_inputs

_SECONDS_TO_END = 6


def _read_order(path: Path) -> Scenario:
    scenario = Scenario.model_validate_json(path.read_bytes())
    scenario = join_secrets(scenario, base64.b64decode(os.environ.pop(SECRETS_VARIABLE, "")).decode() or "[]")
    return with_paths(scenario, lambda name: str(path.resolve().parent / name))


def _undo_ray_limits() -> None:
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray allows one thread, which slows vLLM's CPU work
        os.environ.pop("PYTHONBREAKPOINT", None)  # A build cannot import Ray's debugger, and would run on.
    if threads := os.environ.get(THREADS_VARIABLE):
        os.environ["OMP_NUM_THREADS"] = threads
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _channel_for(scenario: Scenario) -> Channel:
    sources = (dict(os.environ), scenario.to_document())
    secrets = [secret for source in sources for secret in secret_values(source)]
    return Channel(sys.stdout.buffer, [*secrets, *secrets_of_inputs(gather_inputs(scenario)[1].values())])


def _watch_lease(on_end: Callable[[], object]) -> LeaseWatch | None:
    key, _, grace = os.environ.get(LEASE_VARIABLE, "").partition(" ")
    return LeaseWatch(key, float(grace), on_end) if key else None


def _end_at_once() -> None:
    is_leader = os.getpgrp() == os.getpid()  # of the group that Ray made, which holds the build's tools
    os.kill(0 if is_leader else os.getpid(), signal.SIGKILL)


async def _run(scenario: Scenario, job_spec: JobSpec, channel: Channel) -> None:
    node_run = (
        PartsJob(scenario, job_spec, channel) if has_parts(scenario) else NodeRun(scenario, job_spec, channel)
    )
    loop = asyncio.get_running_loop()
    run = asyncio.ensure_future(node_run.run())
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, run.cancel)

    def end_with_the_lease() -> None:
        node_run.why_stopped = ClusterError("the lease ended: the client was silent for too long")
        loop.call_soon_threadsafe(run.cancel)
        time.sleep(_SECONDS_TO_END)  # only a build, which cannot be cancelled, outlasts this
        evidence = blank_evidence(scenario)
        evidence.failure = Failure.untestable(node_run.why_stopped, Phase.BUILD)
        channel.finish(evidence.model_dump(mode="json"))
        _end_at_once()

    lease = _watch_lease(end_with_the_lease)
    evidence = await run
    if lease and lease.is_unreadable:
        evidence.hardware.unchecked.append(
            "This node's Ray cannot read the lease, so the job ran without one."
        )
    channel.finish(evidence.model_dump(mode="json"))


def main(order: Path) -> None:
    _undo_ray_limits()
    scenario, spec_file = _read_order(order), order.with_name(JOB_SPEC_FILE)
    job_spec = JobSpec.model_validate_json(spec_file.read_bytes()) if spec_file.exists() else JobSpec()
    channel = _channel_for(scenario)
    if job_spec.task == "doctor":
        for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
            os.environ.pop(name, None)  # Ray hides the GPUs from a job that asks for none
        channel.finish(examine(scenario).model_dump(mode="json"))
    elif job_spec.task == "download":
        _watch_lease(_end_at_once)
        # What is quick to refuse comes before hours of weights.
        evidence = (
            check_ahead(scenario, job_spec, channel) if has_parts(scenario) else blank_evidence(scenario)
        )
        evidence.failure = evidence.failure or download(scenario, channel).failure
        channel.finish(evidence.model_dump(mode="json"))
    else:
        asyncio.run(_run(scenario, job_spec, channel))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
