"""Has a run record what of vLLM it executes; see `vrepro_backends.executed`."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vrepro.builds.resolver import added_packages
from vrepro.node.job.channel import Channel
from vrepro.node.server.launch import Launch
from vrepro.paths import BACKENDS_PACKAGE

EXECUTED_FILE = "executed.txt"
LINES_FILE = "lines.txt"
_COVERAGE = "coverage==7.18.1"  # Exact, since its lines are read from its collector while it runs.

Lines = dict[str, set[int]]
"""By file, such as `vllm/platforms/rocm.py`."""


def _with_recorder(launch: Launch, variables: dict[str, str]) -> Launch:
    path = f"{BACKENDS_PACKAGE / 'executed' / 'site'}{os.pathsep}{launch.env['PYTHONPATH']}"
    return replace(launch, env=launch.env | variables | {"PYTHONPATH": path})


def recording(launch: Launch, *, functions: bool) -> Launch:
    """Without `functions`, only files. A container's variables are fixed by now, so it records nothing."""
    if launch.build.container:
        return launch
    variables = {
        "VREPRO_EXECUTED": str(launch.scratch / EXECUTED_FILE),
        "VREPRO_TRACED_PACKAGE": str(launch.build.package) if functions else "",
    }
    return _with_recorder(launch, variables)


def send_record(launch: Launch, channel: Channel) -> None:
    if (record := launch.scratch / EXECUTED_FILE).exists():
        lines = sorted(set(record.read_text(errors="replace").splitlines()))
        channel.write(EXECUTED_FILE, "".join(f"{line}\n" for line in lines))


def read_lines(folder: Path) -> Lines:
    """Empty if the run in this folder recorded none."""
    lines: Lines = {}
    with contextlib.suppress(OSError):
        for row in (folder / LINES_FILE).read_text(errors="replace").splitlines():
            file, _, numbers = row.rpartition(" ")
            lines.setdefault(file, set()).update(map(int, filter(str.isdecimal, numbers.split(","))))
    return lines


@contextlib.contextmanager
def recording_lines(launch: Launch, channel: Channel) -> Iterator[Launch]:
    """Records nothing in a container."""
    if launch.build.container:
        yield launch
        return
    library = added_packages([_COVERAGE], launch.modules.identity, {}, launch.cache, with_dependencies=False)
    variables = {
        "VREPRO_EXECUTED_LINES": str(launch.scratch / LINES_FILE),
        "VREPRO_TRACED_PACKAGE": str(launch.build.package),
        "VREPRO_COVERAGE": str(library),
    }
    try:
        yield _with_recorder(launch, variables)
    finally:
        files = sorted(read_lines(launch.scratch).items())
        rows = (f"{file} {','.join(map(str, sorted(lines)))}\n" for file, lines in files)
        channel.write(LINES_FILE, "".join(rows))
