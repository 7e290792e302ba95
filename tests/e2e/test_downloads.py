"""On real Ray, a run's model is fetched by a job that holds no GPU."""

import pytest

from tests.support.hub import SHARDS, serve_hub
from vrepro.cluster import cluster as cluster_module
from vrepro.cluster.cluster import Cluster
from vrepro.gpus import Gpus
from vrepro.runs import Plan
from vrepro.runs.runner import Runner
from vrepro.scenario import Scenario

pytestmark = pytest.mark.slow


def test_the_gpus_are_taken_only_after_the_download(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "local_gpus", lambda: Gpus(2))
    held, said = {}, []

    def note_gpus_in_use(name):
        held[name] = sum(actor["required_resources"].get("GPU", 0) for actor in cluster.api.live_actors())

    def run(env):
        keys = stand_in | {"model": "a/b", "needs": {"gpus": 2}, "describe": "MI355X", "env": env}
        return Runner(cluster, tmp_path).run(
            Plan(Scenario(**keys), "full"), lambda *one: said.append(one[:2])
        )

    with Cluster() as cluster, serve_hub(note_gpus_in_use) as env:
        env |= {"HF_HOME": str(tmp_path / "models")}
        refused = run(env | {"HF_TOKEN": "the-wrong-one"})
        first, second = run(env), run(env)
    assert (refused.verdict, refused.failure.phase) == ("untestable", "download")
    assert (first.verdict, second.verdict, len(first.hardware.gpu_ids)) == ("pass", "pass", 2)
    assert [held[name] for name in SHARDS] == [0, 0]
    assert ("download", "a/b: 0.0 of 0.0 GB") in said
    assert [result.phases[0].name for result in (first, second)] == ["download", "checks"]
