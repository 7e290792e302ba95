"""Has a run record what of vLLM it executes; see `vrepro_backends.executed`."""

import os
from dataclasses import replace

from vrepro.node.job.channel import Channel
from vrepro.node.server.launch import Launch
from vrepro.paths import BACKENDS_PACKAGE

EXECUTED_FILE = "executed.txt"


def recording(launch: Launch, *, functions: bool) -> Launch:
    """Without `functions`, only files. A container's variables are fixed by now, so it records nothing."""
    if launch.build.container:
        return launch
    env = launch.env | {
        "PYTHONPATH": f"{BACKENDS_PACKAGE / 'executed' / 'site'}{os.pathsep}{launch.env['PYTHONPATH']}",
        "VREPRO_EXECUTED": str(launch.scratch / EXECUTED_FILE),
        "VREPRO_TRACED_PACKAGE": str(launch.build.package) if functions else "",
    }
    return replace(launch, env=env)


def send_record(launch: Launch, channel: Channel) -> None:
    if (record := launch.scratch / EXECUTED_FILE).exists():
        lines = sorted(set(record.read_text(errors="replace").splitlines()))
        channel.write(EXECUTED_FILE, "".join(f"{line}\n" for line in lines))
