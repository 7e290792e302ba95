import json
import os
import shutil

import pytest

from tests.e2e.dry_configs import DEEPSEEK_R1
from tests.support.command import ROOT, Started
from tests.support.repositories import STAND_IN_SERVER, commit
from vrepro.cluster.embedded import EmbeddedRay
from vrepro.gpus import Gpus
from vrepro.scenario import dump_yaml


@pytest.fixture(scope="session")
def ray_address():
    """One running Ray for all tests; its token is in the environment meanwhile."""
    ray = EmbeddedRay(Gpus())
    try:
        ray.wait_until_ready()
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(os.environ, "RAY_AUTH_TOKEN", ray.token)
            yield ray.api.url
    finally:
        ray.stop()


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The keys of a scenario that runs against the stand-in server."""
    checkout = tmp_path_factory.mktemp("stand-in")
    commit(checkout, STAND_IN_SERVER)
    return {"name": "stand-in", "model": "some/model", "build": str(checkout)}


@pytest.fixture
def start(request, tmp_path):
    """Starts `vrepro run` of a scenario (a name, or its keys) on the running Ray, or on an embedded one."""
    started = []

    def start(scenario, *arguments, embedded=False, **variables):
        if isinstance(scenario, dict):
            (tmp_path / "scenario.yaml").write_text(dump_yaml(scenario))
            scenario = tmp_path / "scenario.yaml"
        address = [] if embedded else ["--address", request.getfixturevalue("ray_address")]
        started.append(Started([scenario, *arguments, *address], tmp_path / "results", **variables))
        return started[-1]

    yield start
    for run in started:
        run.process.terminate()
        run.process.wait()


@pytest.fixture
def run(start):
    return lambda *arguments, **options: start(*arguments, **options).finish()


@pytest.fixture
def headline_configs(tmp_path):
    """For `--hf-config`: the headline scenarios' models, in their published shape."""
    folder = tmp_path / "configs"
    shutil.copytree(ROOT / "examples/reports/glm-5.3-flash", folder / "zai-org--GLM-5.3-Flash")
    (folder / "deepseek-ai--DeepSeek-R1").mkdir()
    (folder / "deepseek-ai--DeepSeek-R1/config.json").write_text(json.dumps(DEEPSEEK_R1))
    return folder
