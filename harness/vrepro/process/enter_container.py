"""Runs Python inside a container image as if it ran here: `enter_container.py SETTINGS ARGUMENTS...`.

Run as a file, on the standard library alone. The image needs nothing but its own `python3`.

The container cannot outlive this process. We remove it when we end or get SIGTERM; after SIGKILL, its
standard input closes, which ends its first process, and `--rm` does the rest.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

RUN_VARIABLE = "VREPRO_CONTAINER"
"""JSON with what one run adds: `name`, `options` and `variables`."""

_FIRST_PROCESS = """\
import os, subprocess, sys, threading
paths = [os.environ.pop("VREPRO_PYTHONPATH", ""), os.environ.get("PYTHONPATH", "")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
child = subprocess.Popen([sys.executable] + sys.argv[1:], stdin=subprocess.DEVNULL)
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(137)), daemon=True).start()
code = child.wait()
os._exit(code if code >= 0 else 128 - code)
"""


def container_name(stem: str, pid: int) -> str:
    return f"{stem}-{pid}"


def main(settings_file: str, *arguments: str) -> int:
    settings = json.loads(Path(settings_file).read_text())
    run = json.loads(os.environ.pop(RUN_VARIABLE, "{}"))
    engine = settings["engine"]
    name = container_name(run.get("name", f"vrepro-{os.urandom(4).hex()}"), os.getpid())
    os.environ["VREPRO_PYTHONPATH"] = os.environ.pop("PYTHONPATH", "")
    variables = {*run.get("variables", []), *(name for name in os.environ if name.startswith("VREPRO_"))}
    command = [engine, "run", "--rm", "--interactive", "--name", name]
    command += [*settings["options"], *run.get("options", [])]
    # Variables go by name alone, so that their values stay out of the process list.
    command += [f"--env={name}" for name in sorted(variables & os.environ.keys())]
    command += ["--workdir", str(Path.cwd()), "--entrypoint", "python3", settings["image"]]
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    client = subprocess.Popen([*command, "-c", _FIRST_PROCESS, *arguments], stdin=subprocess.PIPE)
    try:
        return client.wait()
    finally:
        assert client.stdin
        client.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            client.wait(1)
        if client.returncode != 0:
            subprocess.run([engine, "rm", "--force", name], capture_output=True, check=False)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
