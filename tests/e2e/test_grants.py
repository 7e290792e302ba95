"""The GPUs that jobs get from real Ray, on made-up files of the amdgpu driver."""

import json
import shlex
import sys

import pytest

from tests.support.command import ROOT, wait_until
from tests.support.driver import make_driver
from vrepro import gpus
from vrepro.cluster import cluster as cluster_module
from vrepro.cluster import embedded
from vrepro.cluster.cluster import Cluster
from vrepro.gpus import CUDA, HIP, ROCR, Gpus
from vrepro.node.job.spec import JobSpec
from vrepro.scenario import Scenario

pytestmark = pytest.mark.slow

# Enough for Ray to take the machine for one with AMD GPUs.
AMDSMI = """\
class AmdSmiInitFlags: INIT_AMD_GPUS = 2
AmdSmiMemoryType, AmdSmiLibraryException = None, Exception
amdsmi_init = amdsmi_shut_down = lambda *_: None
amdsmi_get_processor_handles = lambda: list(range(8))
amdsmi_get_gpu_id = lambda _: 0x75B3
"""
JOB = """\
import json, os, pathlib, sys, time
sys.path.append(sys.argv[1])
from tests.support.driver import driver_paths
from vrepro import gpus
from vrepro.node.health.hardware import allocate_gpus
from vrepro.scenario import Scenario
folder = pathlib.Path(sys.argv[2])
vars(gpus).update(driver_paths(folder))
ids = allocate_gpus(Scenario(name="s", model="m", needs={"gpus": 2})).ids
(folder / f"{os.getpid()}.part").write_text(json.dumps([ids, os.environ.get("HIP_VISIBLE_DEVICES")]))
(folder / f"{os.getpid()}.part").rename(folder / f"{os.getpid()}.json")
time.sleep(600)
"""
CASES = [
    pytest.param(variable, has_amdsmi, own_ray, marks=[] if is_default else pytest.mark.extended)
    for variable in (HIP, CUDA, ROCR)
    for has_amdsmi in (False, True)
    for own_ray in (False, True)
    if not (variable == ROCR and has_amdsmi and own_ray)  # Ray itself refuses to start.
    for is_default in [(variable, has_amdsmi, own_ray) == (HIP, False, True)]
]


@pytest.mark.parametrize(("variable", "has_amdsmi", "own_ray"), CASES)
def test_two_jobs_get_the_visible_gpus_and_share_none(variable, has_amdsmi, own_ray, tmp_path, monkeypatch):
    """With `own_ray`, Ray has the variables as the user left them, as on a cluster."""
    for name, path in make_driver(tmp_path).items():
        monkeypatch.setattr(gpus, name, path)
    for name in gpus.VISIBILITY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, "4,5,6,7")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    if has_amdsmi:
        (tmp_path / "amdsmi.py").write_text(AMDSMI)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    if own_ray:
        theirs = {variable: "4,5,6,7"} | {f"RAY_EXPERIMENTAL_NOSET_{name}": "1" for name in (HIP, CUDA)}
        ours = embedded.ray_environment
        monkeypatch.setattr(embedded, "ray_environment", lambda *given: ours(*given) | theirs)
        monkeypatch.setattr(cluster_module, "local_gpus", lambda: Gpus(4))
    request = cluster_module.job_request
    entrypoint = {"entrypoint": shlex.join([sys.executable, "-c", JOB, str(ROOT), str(tmp_path)])}
    monkeypatch.setattr(cluster_module, "job_request", lambda *given: request(*given) | entrypoint)
    with Cluster() as cluster:
        [node] = cluster.survey()
        for job in "ab":
            cluster.submit(job, Scenario(name="s", model="m", needs={"gpus": 2}), JobSpec(), node)

        def both_have_gpus():
            for job in "ab":
                assert cluster.api.job(job)["status"] != "FAILED", cluster.api.job(job)["message"]
            return len(list(tmp_path.glob("*.json"))) == 2

        wait_until(both_have_gpus, 300)
    seen = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert sorted(name for ids, _ in seen for name in ids) == list("4567")
    assert (seen[0][1] != seen[1][1]) == has_amdsmi  # Only then does Ray write to HIP's variable.
