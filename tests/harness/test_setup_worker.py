import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from vrepro.cluster import setup_worker

pytestmark = pytest.mark.slow

RAYS_OWN = Path(find_spec("ray").origin).parent / "_private/workers/setup_worker.py"


@pytest.mark.parametrize("value", ["a 'plain' one", "$HOME", "${HOME}/${UNSET}"])
def test_a_worker_starts_as_under_rays_own_script(tmp_path, value):
    (worker := tmp_path / "a worker.py").write_text(
        "import os, sys; print(sys.argv, os.getcwd(), os.getenv('X'))"
    )
    context = {"env_vars": {"X": value}, "command_prefix": ["cd", str(tmp_path), "&&"], "java_jars": []}
    arguments = [
        worker,
        "--port=1",
        f"--serialized-runtime-env-context={json.dumps(context)}",
        "--language=PYTHON",
    ]
    ours, theirs = (
        subprocess.check_output([sys.executable, script, *arguments], text=True)
        for script in (setup_worker.__file__, RAYS_OWN)
    )
    assert ours == theirs
    assert str(tmp_path) in ours and "$" not in ours
