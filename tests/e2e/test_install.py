"""vrepro as users get it: installed outside the checkout, and on a node that has only Ray."""

import io
import json
import subprocess
import sys
import zipfile

import pytest

from tests.support.command import ROOT, users_env
from vrepro.cluster.bundle import pack
from vrepro.node.job.channel import read_frame
from vrepro.process.tools import uv
from vrepro.scenario import Scenario

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.extended)])
def test_an_installed_vrepro_runs_glm_boot(source, tmp_path):
    package = f"vrepro @ git+{ROOT.as_uri()}"
    if source == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path, ROOT, purpose="build the wheel")
        [package] = tmp_path.glob("*.whl")
    uv("venv", "--python", sys.executable, tmp_path / "env", purpose="make an environment")
    uv("pip", "install", "--python", tmp_path / "env", package, purpose="install vrepro")
    command = [tmp_path / "env/bin/vrepro", "run", "glm-boot", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=users_env())
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "results" / json.loads(done.stdout)["id"] / "server.log").exists()


@pytest.mark.extended
def test_a_node_without_vrepro_installs_what_the_job_needs(stand_in, tmp_path):
    bundle = pack(Scenario.model_validate(stand_in), shares_disk=False)
    zipfile.ZipFile(io.BytesIO(bundle)).extractall(tmp_path / "job")
    uv("venv", "--python", sys.executable, tmp_path / "bare", purpose="make an environment")
    command = [tmp_path / "bare/bin/python", "bootstrap.py", "order.json"]
    output = subprocess.check_output(command, cwd=tmp_path / "job", text=True, env=users_env())
    evidence = read_frame(output.splitlines()[-1])["evidence"]
    assert (evidence["failure"], evidence["steps"][0]["verdict"]) == (None, "pass")
