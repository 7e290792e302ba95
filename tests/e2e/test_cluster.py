"""Three Ray nodes that share no network, folder or shared memory with each other or with the client."""

import itertools
import json
import shutil
import subprocess

import pytest

from tests.support.command import ROOT, VREPRO, users_env, vrepro, wait_until
from tests.support.lab import MODELS, Lab, why_not_here
from tests.support.repositories import commit

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(why_not_here()), reason=why_not_here() or "")]

HOLDS_ITS_GPUS = "import time; print('held', time.time()); time.sleep(2); print('held', time.time())"
DESCRIBED = {"describe": "MI355X", "steps": [{"name": "probe", "script": "probe.py"}]}


@pytest.fixture(scope="module")
def lab():
    with Lab() as lab:
        commit(lab.folder / "sound", {"vllm/__init__.py": ""})
        yield lab


@pytest.fixture
def client(lab, request):
    folder = lab.client_folder / request.node.name
    folder.mkdir()

    class Client:
        store = folder / "results"

        def write(self, probe, name="toy", **keys):
            (folder / "probe.py").write_text(probe)
            scenario = {"name": name, "build": str(lab.folder / "sound"), **DESCRIBED, **keys}
            (folder / f"{name}.yaml").write_text(json.dumps(scenario))

        def __call__(self, *words):
            done = vrepro(*words, "--json", cwd=folder, **lab.variables)
            assert "\nTraceback" not in done.stderr, done.stderr
            return done.returncode, json.loads(done.stdout), done.stderr

        def start(self, *words, **variables):
            return subprocess.Popen(
                [*VREPRO, *words], cwd=folder, env=users_env(**lab.variables, **variables)
            )

    return Client()


def test_a_sweep_is_placed_by_accelerator_and_no_gpu_is_granted_twice(client):
    wishes = [(8, "MI350X"), (4, "MI350X"), (4, "MI355X"), (4, "MI355X"), (4, "MI355X"), (8, "MI355X")]
    for number, (gpus, model) in enumerate(wishes):
        client.write(HOLDS_ITS_GPUS, f"s{number}", needs={"gpus": gpus, "accelerator": model})
    code, night, progress = client("sweep", ".")
    assert code == 0 and [run["verdict"] for run in night["runs"]] == ["pass"] * 6
    assert "queued for 4×MI350X" in progress or "queued for 8×MI350X" in progress
    held = []
    for run, (gpus, model) in zip(night["runs"], wishes, strict=True):
        hardware = run["hardware"]
        assert (MODELS[int(hardware["node"][-1])], len(hardware["gpu_ids"])) == (model, gpus)
        assert (hardware["gpu"], hardware["gpus"]) == ("described", 0)
        start, end = map(float, (client.store / run["id"] / "step-probe.log").read_text().split()[1::2])
        held += [((hardware["node"], gpu), start, end) for gpu in hardware["gpu_ids"]]
    assert len({node for (node, _), _, _ in held}) == 3
    for (gpu, _, end), (other, start, _) in itertools.pairwise(sorted(held)):
        assert gpu != other or end <= start


@pytest.mark.extended
def test_a_parallel_bisect_sets_a_bad_node_aside(client, lab):
    files = [
        {"vllm/__init__.py": f"broken = {number >= 3}", "vllm/other.py": f"n = {number - (number >= 3)}"}
        for number in range(6)
    ]
    commits = [commit(lab.folder / "history", one) for one in files]  # the culprit reverts cleanly
    # An idle cluster hands out node-0 first, so it gets a sound build at the latest in the confirming run.
    client.write("import platform, vllm\nassert not (vllm.broken or platform.node() == 'node-0'), 'the bug'")
    code, answer, _ = client(
        "bisect", "toy.yaml", "--repo", lab.folder / "history", "--good", commits[0], "--bad", commits[-1]
    )
    assert (code, answer["culprit"], list(answer["marked_nodes"])) == (0, commits[3], ["node-0"])


def test_an_unfit_node_is_named_by_doctor_and_its_run_goes_elsewhere(client, lab):
    client.write("", needs={"gpus": 8, "accelerator": "MI355X"})
    with (lab.home(1) / "filler").open("wb") as filler:
        filler.write(bytes(shutil.disk_usage(lab.home(1)).free - 60_000_000))
    try:
        code, result, _ = client("run", "toy.yaml")
        _, health, _ = client("doctor")
    finally:
        (lab.home(1) / "filler").unlink()
    assert (code, result["ray_node"]) == (0, "node-2")
    assert [(one["node"], "unfit" in one["title"]) for one in result["attempts"]] == [("node-1", True)]
    errors = {
        (node["node"], one["check"])
        for node in health["nodes"]
        for one in node["findings"]
        if one["level"] == "error"
    }
    assert {("node-1", "cache"), ("node-0", "Ray")} <= errors and ("node-2", "cache") not in errors


def test_a_killed_client_can_attach_again_and_its_job_ends_with_the_lease(client, lab):
    client.write(
        (ROOT / "tests/support/hard_to_end.py").read_text(), needs={"gpus": 8, "accelerator": "MI350X"}
    )
    first = client.start("run", "toy.yaml", VREPRO_LEASE_SECONDS="8")
    wait_until(lambda: list(client.store.glob("*/step-probe.log")), 120)
    first.kill()
    second = client.start("attach")
    with pytest.raises(subprocess.TimeoutExpired):
        second.wait(14)
    assert lab.strays(0) and list(lab.inside(0, "/dev/shm").glob("left-by-*"))
    second.kill()
    wait_until(lambda: not lab.strays(0), 60)
    assert not list(lab.inside(0, "/dev/shm").glob("left-by-*"))
    code, result, _ = client("attach")
    assert code == 125 and "lease ended" in result["failure"]["title"]
    assert (client.store / result["id"] / "step-probe.log").read_text().count("waiting to go") == 1


def test_a_detached_run_is_collected_later(client):
    client.write("raise ValueError('the bug')")
    code, started, _ = client("run", "toy.yaml", "--detach")
    assert code == 0 and client("jobs")[1]["uncollected"] == [started["id"]]
    code, result, _ = client("attach", started["id"])
    assert (code, result["failure"]["title"]) == (1, "ValueError: the bug (in probe.py:<module>)")
    assert client("jobs")[1]["uncollected"] == []
