"""How many runs of a sweep go at once."""

import threading

import pytest

from vrepro.cluster.nodes import Node
from vrepro.gpus import Gpus
from vrepro.runs import Plan
from vrepro.scenario import Scenario
from vrepro.search import room

GIB = 1 << 30
SERVED = {"name": "toy", "model": "m", "steps": [{"requests": {}}]}
COMPUTED = Plan(Scenario.model_validate(SERVED), "full")
DRY = Plan(Scenario.model_validate(SERVED | {"dry": {}, "describe": "MI355X"}), "dry")


@pytest.fixture
def machine(monkeypatch):
    def have(cores, gib):
        monkeypatch.setattr(room, "usable_cores", lambda: cores)
        monkeypatch.setattr(room, "free_bytes", lambda: gib * GIB)

    return have


@pytest.mark.parametrize(("cores", "gib", "runs"), [(2, 20, 2), (64, 13, 3), (0.5, 1, 1), (512, 2048, 64)])
def test_dry_runs_fill_the_cores_or_the_memory(bench, machine, cores, gib, runs):
    machine(cores, gib)
    assert room.SweepRoom(bench.cluster).width([COMPUTED, DRY]) == runs


def test_each_node_of_a_cluster_counts(bench, monkeypatch):
    nodes = [Node("a", "a", Gpus(0), 8, memory=64 * GIB), Node("b", "b", Gpus(0), 8, memory=9 * GIB)]
    bench.cluster.address = "ray-head:8265"
    monkeypatch.setattr(bench.cluster, "workers", lambda: nodes)
    assert [room.room_for(bench.cluster, plan) for plan in (DRY, COMPUTED)] == [10, 2]


def test_a_run_that_computes_or_is_timed_runs_alone(bench, machine):
    machine(4, 64)
    sweep = room.SweepRoom(bench.cluster)
    assert sweep.admits(DRY, [DRY] * 3) and sweep.admits(COMPUTED, [])
    assert not sweep.admits(DRY, [COMPUTED]) and not sweep.admits(COMPUTED, [DRY])
    assert room.SweepRoom(bench.cluster, 2).admits(COMPUTED, [COMPUTED])
    assert room.search_width(bench.cluster, DRY.with_hints(is_timed=True)) == 1


@pytest.mark.parametrize(
    ("step", "runs"), [({"script": "a.py"}, 4), ({"script": {"path": "a.py", "server": True}}, 1)]
)
def test_a_probe_takes_one_core(bench, machine, step, runs):
    machine(4, 64)
    scenario = Scenario.model_validate(SERVED | {"describe": "MI355X", "steps": [step]})
    assert room.search_width(bench.cluster, Plan(scenario, "full")) == runs


def test_a_dry_sweep_runs_side_by_side(night, machine):
    machine(3, 64)
    night.text, together = "model: m, steps: [{requests: {}}]", threading.Barrier(3, timeout=20)
    sweep = night(lambda _: together.wait() and None, names=("a", "b", "c"), profile="dry")
    assert [cell.verdict for cell in sweep.cells] == ["pass"] * 3
