import os
import subprocess
import sys

import pytest


@pytest.fixture(autouse=True)
def _described():
    if "VREPRO_EMULATION" not in os.environ:
        pytest.skip("needs a build's Python with a described GPU")


@pytest.fixture
def run_script(tmp_path):
    """Runs a file, or a text, as a script step would. Gives the exit code and the lines of output."""

    def run(script, *arguments, backend="upstream", **env):
        if isinstance(script, str):
            (tmp_path / "script.py").write_text(script)
            script = tmp_path / "script.py"
        folders = os.environ["PYTHONPATH"].split(os.pathsep)
        kept = [folder for folder in folders if backend == "bundled" or not folder.endswith("bundled/site")]
        if backend == "bundled" and os.environ["VREPRO_BACKEND"] != "bundled":
            pytest.skip("needs the bundled backend")
        env |= {
            "PYTHONPATH": os.pathsep.join([*kept, str(script.parent)]),
            "VREPRO_BACKEND": backend,
            "VREPRO_EVENTS": str(tmp_path / "events"),
        }
        inherited = {name: value for name, value in os.environ.items() if "USE_AITER" not in name}
        done = subprocess.run(
            [sys.executable, script, *arguments],
            env=inherited | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        return done.returncode, done.stdout.splitlines()

    return run
