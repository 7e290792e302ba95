"""Runs on two of the lab's three nodes."""

import json
import shutil

import pytest

from tests.support import spanning
from tests.support.command import Started, vrepro
from tests.support.lab import Lab, why_not_here
from tests.support.repositories import STAND_IN_SERVER, commit

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(why_not_here()), reason=why_not_here() or "")]


@pytest.fixture(scope="module")
def lab():
    with Lab() as lab:
        commit(lab.folder / "stand-in", STAND_IN_SERVER)
        yield lab


def write(lab, name, **keys):
    scenario = {
        "name": name,
        "model": "mini/deepseek",
        "build": str(lab.folder / "stand-in"),
        "describe": "MI355X",
    }
    scenario |= {"needs": {"gpus": 8, "nodes": 2}, "flags": {"tensor-parallel-size": 2}}
    (file := lab.client_folder / f"{name}.yaml").write_text(json.dumps(scenario | keys))
    return file


def start(lab, name, **keys):
    return Started([write(lab, name, **keys)], lab.client_folder / name, **lab.variables)


@pytest.mark.parametrize(
    ("set_up", "node"),
    [
        ("tp2", 2),
        pytest.param("dp2", 1, marks=pytest.mark.extended),
        pytest.param("prefill-decode", 1, marks=pytest.mark.extended),
    ],
)
def test_real_vllm_serves_on_two_nodes_and_a_killed_server_is_the_first_cause(lab, set_up, node):
    done = spanning.under_load(lab, set_up, set_up, lambda: spanning.kill_server(lab, node))
    assert [step["verdict"] for step in done.result["steps"]] == ["pass", "fail"], done.stderr
    assert (done.failure["node"], done.failure["kind"]) == (f"node-{node}", "native_crash")
    assert [server["node"] for server in done.result["servers"]] == ["node-1", "node-2"]
    assert spanning.left_behind(lab) == []


@pytest.mark.extended
def test_two_clients_that_each_want_two_of_three_nodes_both_finish(lab):
    clients = [start(lab, name, steps=[{"requests": {}}, {"idle": 3}]) for name in ("one", "other")]
    assert [client.finish().exit_code for client in clients] == [0, 0]


def test_too_few_nodes_and_builds_that_differ_are_refused_before_a_gpu_is_held(lab):
    many = start(lab, "many", needs={"gpus": 8, "nodes": 4}, flags={"tensor-parallel-size": 4}).finish()
    assert many.exit_code == 125 and "the cluster has 3; add nodes" in many.failure["title"]
    for number in spanning.NODES:
        commit(lab.folder / "own", STAND_IN_SERVER | {"vllm/node.py": f"number = {number}"})
        shutil.copytree(lab.folder / "own", lab.home(number) / "own")
    needs = {"gpus": 8, "nodes": 2, "accelerator": "MI355X"}
    differing = start(lab, "differing", build=str(lab.folder / "n/own"), needs=needs).finish()
    assert differing.exit_code == 125 and "differs between the nodes" in differing.failure["title"]
    assert not lab.api.job(differing.result["ray_job_id"]).get("entrypoint_num_gpus")
    assert differing.result["hardware"]["gpu_ids"] == []


@pytest.mark.extended
def test_a_detached_run_holds_together_without_its_client(lab):
    store = ["--results", lab.client_folder / "detached"]
    assert vrepro("run", write(lab, "detached"), "--detach", *store, **lab.variables).returncode == 0
    done = vrepro("attach", "--json", *store, **lab.variables)
    assert done.returncode == 0 and done.stdout.count('"node_rank"') == 2, done.stderr
