"""The job's main program: `python -m vrepro.node ORDER`."""

import asyncio
import base64
import os
import resource
import signal
import sys
from pathlib import Path

from vrepro.node.channel import Channel
from vrepro.node.order import SECRETS_VARIABLE, THREADS_VARIABLE
from vrepro.node.run import NodeRun
from vrepro.scenario import Scenario
from vrepro.scenario.files import with_paths
from vrepro.scenario.secrets import join_secrets, secret_values


def _read_order(path: Path) -> Scenario:
    scenario = Scenario.model_validate_json(path.read_bytes())
    scenario = join_secrets(scenario, base64.b64decode(os.environ.pop(SECRETS_VARIABLE, "")).decode() or "{}")
    return with_paths(scenario, lambda name: str(path.resolve().parent / name))


def _undo_ray_limits() -> None:
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray allows one thread, which slows vLLM's CPU work
    if threads := os.environ.get(THREADS_VARIABLE):
        os.environ["OMP_NUM_THREADS"] = threads
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


async def _run(scenario: Scenario) -> None:
    secrets = [
        secret
        for source in (dict(os.environ), scenario.env, scenario.flags, *map(dict, scenario.by_version))
        for secret in secret_values(source)
    ]
    channel = Channel(sys.stdout.buffer, secrets)
    run = asyncio.ensure_future(NodeRun(scenario, channel).run())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, run.cancel)
    channel.finish((await run).model_dump(mode="json"))


if __name__ == "__main__":
    _undo_ray_limits()
    asyncio.run(_run(_read_order(Path(sys.argv[1]))))
