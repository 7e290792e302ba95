"""The job's entry point: unpacks our code, finds or makes a Python that can run it, and hands over.

A node needs only Ray, so whatever Python it has runs this as a file, on the standard library alone. That is
why it keeps to the cache's layout and locks (see builds/cache.py) by itself.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
# As `-m`, but a third sooner: with few collections, and without the command line that httpx would load.
_RUN_MODULE = """\
import gc, runpy, sys
gc.set_threshold(50_000)
sys.modules["httpx._main"] = None
runpy.run_module(sys.argv.pop(1), run_name="__main__")
gc.freeze()
"""


def _cached(content: bytes, make: Callable[[Path], object]) -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("VREPRO_CACHE") or cache_home / "vrepro").resolve() / "node"
    folder = root / hashlib.sha256(content).hexdigest()[:16]
    (root / ".locks").mkdir(parents=True, exist_ok=True)
    in_use = os.open(root / ".locks" / f"{folder.name}.use", os.O_CREAT | os.O_WRONLY, 0o644)
    fcntl.flock(in_use, fcntl.LOCK_SH)
    os.set_inheritable(in_use, True)  # held until the job ends
    with (root / ".locks" / f"{folder.name}.write").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(folder)
    os.utime(folder)
    return folder


def _install(requirements: list[str], folder: Path) -> None:
    print(f"installing vrepro's dependencies in {folder}", flush=True)
    tools, env = folder / "tools", folder / "env"
    python = sys.executable if sys.version_info[:2] >= (3, 11) else ">=3.11"
    commands: list[list[str | Path]] = [
        [sys.executable, "-m", "venv", tools],
        [tools / "bin/python", "-m", "pip", "install", "--quiet", "uv"],
        [tools / "bin/uv", "venv", "--quiet", "--relocatable", "--python", python, env],
        [tools / "bin/uv", "pip", "install", "--quiet", "--python", env, *requirements],
    ]
    if any(subprocess.run(command, check=False).returncode for command in commands):
        sys.exit("cannot install vrepro's dependencies on this node; install vrepro beside its Ray")


def _python() -> str:
    requirements = (BUNDLE / "requirements.txt").read_text().splitlines()
    if any(set(requirements) <= set(one.requires or ()) for one in metadata.distributions(name="vrepro")):
        return sys.executable
    content = "\n".join([sys.version, *requirements]).encode()
    return str(_cached(content, lambda folder: _install(requirements, folder)) / "env/bin/python")


def main(order: str) -> None:
    try:
        # Unpacked once a node rather than once a job, which also keeps its bytecode.
        code = _cached((BUNDLE / "code.zip").read_bytes(), zipfile.ZipFile(BUNDLE / "code.zip").extractall)
        python = _python()
    except OSError as error:
        sys.exit(f"cannot fill the cache ({error}); free some space, or set VREPRO_CACHE on the node")
    # Ray adds the bundle and its own vendored packages to the path, which vLLM is not to inherit.
    path = [Path(entry) for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry]
    if path := [entry for entry in path if entry.resolve() != BUNDLE and entry.name != "thirdparty_files"]:
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, path))
    for name in ("PYTHONSAFEPATH", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    os.environ["VREPRO_RAY_PYTHON"] = sys.executable
    os.chdir(code)
    os.execv(python, [python, "-c", _RUN_MODULE, "vrepro.node", str(BUNDLE / order)])


if __name__ == "__main__":
    main(sys.argv[1])
