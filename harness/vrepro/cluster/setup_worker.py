"""Starts a worker of the embedded Ray, as Ray's script of this name does. Run as a file.

That one imports all of Ray just to set variables and exec, which is a quarter of a job's start. It still gets
whatever is not plain.
"""

import argparse
import json
import os
import runpy
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    options, worker = parser.parse_known_args()
    context = json.loads(options.context or "{}")
    variables, prefix = context.pop("env_vars", None) or {}, context.pop("command_prefix", None) or []
    python = context.pop("py_executable", None) or shlex.quote(sys.executable)
    if options.language == "PYTHON" and not any(context.values()) and "${" not in "".join(variables.values()):
        command = " ".join([*prefix, "exec", python, shlex.join(worker)])
        for name, value in variables.items():
            os.environ[name] = os.path.expandvars(value)
        os.execvp("bash", ["bash", "-c", command])
    # This folder's modules would shadow the standard library's.
    sys.path = [folder for folder in sys.path if Path(folder) != Path(__file__).resolve().parent]
    ray = find_spec("ray")
    assert ray and ray.origin
    runpy.run_path(str(Path(ray.origin).parent / "_private/workers/setup_worker.py"), run_name="__main__")


if __name__ == "__main__":
    main()
