"""The job's entry point: finds or makes a Python that can run the node side, and hands over to it.

A node needs only Ray, so whatever Python it has runs this as a file, on the standard library alone.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path

BUNDLE = Path(__file__).resolve().parents[2]
_NEEDED = (
    "httpx",
    "lm_eval",
    "packaging",
    "platformdirs",
    "prometheus_client",
    "psutil",
    "pydantic",
    "uv",
    "yaml",
)
_CHECK = (
    "import sys; from importlib.util import find_spec; "
    f"sys.exit(sys.version_info < (3, 11) or not all(map(find_spec, {_NEEDED})))"
)


def _will_do(python: str) -> bool:
    return os.access(python, os.X_OK) and subprocess.run([python, "-c", _CHECK], check=False).returncode == 0


def _own_python() -> str:
    requirements = BUNDLE / "requirements.txt"
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("VREPRO_CACHE") or cache_home / "vrepro") / "node"
    folder = root / hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()[:16]
    root.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            print(f"installing vrepro's dependencies in {folder}", flush=True)
            tools, uv = folder / "tools", folder / "tools" / "bin" / "uv"
            python = sys.executable if sys.version_info[:2] >= (3, 11) else ">=3.11"
            for command in (
                [sys.executable, "-m", "venv", "--clear", tools],
                [tools / "bin" / "python", "-m", "pip", "install", "--quiet", "uv"],
                [uv, "venv", "--quiet", "--clear", "--python", python, folder / "env"],
                [uv, "pip", "install", "--quiet", "--python", folder / "env", "-r", requirements],
            ):
                if subprocess.run(list(map(str, command)), check=False).returncode:
                    sys.exit(
                        "cannot install vrepro's dependencies on this node; install vrepro beside its Ray"
                    )
            (folder / "ready").touch()
    return str(folder / "env" / "bin" / "python")


def main() -> None:
    """Arguments: the order, and the client's own Python, which a node with a shared disk has too."""
    order, clients_python = sys.argv[1:]
    python = next(filter(_will_do, dict.fromkeys([clients_python, sys.executable])), None) or _own_python()
    # Ray puts the bundle on the path itself, but the job's children are not to inherit it.
    inherited = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry]
    if inherited := [
        entry for entry in inherited if Path(entry).resolve() != BUNDLE and "/ray/" not in entry
    ]:
        os.environ["PYTHONPATH"] = os.pathsep.join(inherited)
    os.chdir(BUNDLE)
    os.environ.pop("PYTHONSAFEPATH", None)
    os.execv(python, [python, "-m", "vrepro.node", order])


if __name__ == "__main__":
    main()
