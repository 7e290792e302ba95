"""What is fetched before a run takes its GPUs, and what `doctor` says of it."""

import io
import shutil
from types import SimpleNamespace

import pytest

from tests.support.hub import SHARDS, serve_hub
from vrepro.errors import Origin
from vrepro.node.health import doctor
from vrepro.node.job.channel import Channel
from vrepro.node.models import hub
from vrepro.node.models.downloads import download, downloads_of
from vrepro.node.models.hub import hub_models
from vrepro.scenario import Scenario


@pytest.fixture
def fetched():
    return []


@pytest.fixture
def env(tmp_path, monkeypatch, fetched):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_hub(fetched.append) as env:
        yield env | {"HF_HUB_CACHE": str(tmp_path / "models")}


def scenario(env=None, **keys):
    return Scenario(**{"name": "s", "model": "a/b", "needs": {"gpus": 8}, "env": env or {}, **keys})


def fetch(env, **keys):
    return download(scenario(env, **keys), Channel(io.BytesIO())).failure


def examined(env):
    [finding] = doctor._model(scenario(env), env)
    return finding


def test_only_what_vllm_reads_is_fetched_and_only_once(env, fetched):
    assert fetch(env, flags={"load-format": "dummy"}) is None
    assert sorted(fetched) == ["config.json", "model.safetensors.index.json"]
    assert examined(env).level == "warning"
    assert fetch(env) is None and fetch(env) is None
    assert sorted(fetched[2:]) == SHARDS and examined(env).level == "ok"


def test_with_no_hub_a_model_counts_only_with_all_its_shards(env, tmp_path):
    offline = env | {"HF_HUB_OFFLINE": "1"}
    assert "OFFLINE" in examined(offline).says
    fetch(env)
    assert examined(offline).level == "ok" and fetch(offline) is None
    next(tmp_path.rglob(SHARDS[1])).unlink()
    assert examined(offline).level == "error" and "not whole" in fetch(offline).title


def test_a_refusal_names_the_token(env):
    assert "status 401" in examined(env | {"HF_TOKEN": "wrong"}).says
    failure = fetch(env | {"HF_TOKEN": "wrong"})
    assert (failure.kind, failure.phase) == ("environment", "download") and "HF_TOKEN" in failure.title


def test_a_full_disk_is_the_nodes_fault_and_nothing_is_fetched(env, fetched, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert fetch(env).origin is Origin.NODE and not fetched
    assert "larger disk" in examined(env).fix


def test_what_a_run_needs():
    drafted = scenario(flags={"speculative-config": {"model": "a/draft"}, "revision": "v2"})
    assert [(model.name, model.revision) for model in hub_models(drafted)] == [
        ("a/b", "v2"),
        ("a/draft", None),
    ]
    assert downloads_of(scenario()) != downloads_of(drafted)
    assert downloads_of(scenario(needs={"gpus": 0})) is None
    local = {"model": "/models/b"}
    assert downloads_of(scenario(**local, steps=[{"eval": {"task": "gsm8k", "data": "here"}}])) is None
    assert "gsm8k" in downloads_of(scenario(**local, steps=[{"eval": {"task": "gsm8k"}}]))


@pytest.mark.slow
def test_a_data_set_that_cannot_be_had_stops_the_run_before_the_weights(env, fetched, tmp_path):
    offline = {"HF_DATASETS_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    failure = fetch(env | offline, steps=[{"eval": {"task": "gsm8k"}}])
    assert "get the data of gsm8k" in failure.title and "openai/gsm8k" in failure.excerpt and not fetched


def test_a_busy_hub_is_asked_again_and_never_called_a_refusal(env, monkeypatch):
    monkeypatch.setattr(hub, "_PAUSES", (0, 0))
    with serve_hub(first_answers=[503] * 3) as busy:
        title = fetch(env | busy).title
    assert "busy" in title and "503" in title and "licence" not in title
    with serve_hub(first_answers=[429, 503]) as busy:
        assert fetch(env | busy) is None
