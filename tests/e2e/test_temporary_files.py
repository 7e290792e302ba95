"""Batch systems set TMPDIR to long paths, and a Unix socket's path has only 107 bytes."""

import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.command import remove_exports_folder, users_env, vrepro
from vrepro.cluster import embedded
from vrepro.cluster.api import RayError
from vrepro.gpus import Gpus
from vrepro.process.scratch import LONGEST_FOR_VLLM

pytestmark = pytest.mark.slow

MAKES_SOCKETS = """
import multiprocessing.connection, os, socket, tempfile, uuid
multiprocessing.connection.Listener()
folder = os.environ.get("VLLM_RPC_BASE_PATH", tempfile.gettempdir())
socket.socket(socket.AF_UNIX).bind(f"{folder}/{uuid.uuid4()}")
print("litter:", tempfile.mkdtemp())
"""


@pytest.mark.parametrize("length", [LONGEST_FOR_VLLM, 140])
def test_sockets_fit_and_nothing_stays_however_long_tmpdir_is(run, stand_in, tmp_path, length):
    (tmp_path / "probe.py").write_text(MAKES_SOCKETS)
    scenario = {"name": "probe", "build": stand_in["build"], "steps": [{"script": "probe.py"}]}
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        tmpdir = f"{parent}/".ljust(length, "t")
        Path(tmpdir).mkdir()
        done = run(scenario, embedded=True, TMPDIR=tmpdir)
        assert done.failure is None
        logs = "".join(log.read_text() for log in done.folder.rglob("*.log"))
        assert (f"litter: {tmpdir}" in logs) == (length == LONGEST_FOR_VLLM)

        by_hand = vrepro("python", "--build", stand_in["build"], tmp_path / "probe.py", TMPDIR=tmpdir)
        assert by_hand.returncode == 0, by_hand.stderr
        assert not list(Path(tmpdir).iterdir())

        script, env = vrepro("export", done.folder).stdout, users_env(TMPDIR=tmpdir)
        exported = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=env)
        remove_exports_folder(exported.stdout)
        assert exported.returncode == 0, exported.stderr


def test_a_ray_whose_dashboard_cannot_start_says_why(tmp_path, monkeypatch):
    too_long, usual = tmp_path / ("t" * 110), embedded.ray_environment
    too_long.mkdir()
    monkeypatch.setattr(embedded, "ray_environment", lambda *ours: usual(*ours) | {"TMPDIR": str(too_long)})
    ray = embedded.EmbeddedRay(Gpus())
    try:
        with pytest.raises(RayError, match="path too long") as raised:
            ray.wait_until_ready()
    finally:
        ray.stop()
    assert "\x1b" not in str(raised.value)
