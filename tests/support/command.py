"""Running `vrepro` as a user does."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
VREPRO = [sys.executable, "-m", "vrepro.cli"]
_NOT_INHERITED = ("RAY_ADDRESS", "PYTHONDONTWRITEBYTECODE", "MAKEFLAGS", "ARGS")


def users_env(**variables):
    return {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED} | variables


def vrepro(*arguments, cwd=None, stdin=None, **variables):
    command = [*VREPRO, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, input=stdin, env=users_env(**variables)
    )


def remove_exports_folder(stdout):
    """An exported script keeps its files for the user, and says where."""
    shutil.rmtree(re.search(r"the files of this run are in (.*)", stdout)[1])


@dataclass
class Run:
    exit_code: int
    result: dict
    folder: Path
    stderr: str

    @property
    def failure(self):
        return self.result["failure"]

    def records(self, name):
        return [json.loads(line) for line in (self.folder / name).read_bytes().splitlines()]


class Started:
    """A `vrepro run --json` that is under way."""

    def __init__(self, arguments, store, **variables):
        self.store = store
        self._before = set(store.glob("*"))
        command = [*VREPRO, "run", *map(str, arguments), "--json", "--results", str(store)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(command, **pipes, text=True, env=users_env(**variables))

    def log(self, name="server.log"):
        return "".join(
            file.read_text() for file in self.store.glob(f"*/{name}") if file.parent not in self._before
        )

    def wait_for(self, text, name="server.log"):
        def seen():
            assert self.process.poll() is None, self.process.communicate()
            return text in self.log(name)

        wait_until(seen, 600)

    def finish(self):
        stdout, stderr = self.process.communicate(timeout=1200)
        result = json.loads(stdout) if stdout else {}
        assert "id" in result, stderr
        return Run(self.process.returncode, result, self.store / result["id"], stderr)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.1)
    return found


def still_alive(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]
