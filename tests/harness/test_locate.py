"""What `vrepro locate` refuses."""

import pytest

from tests.support.bench import Bench
from tests.support.command import vrepro
from vrepro.diagnose import make_cause
from vrepro.records import Failure, Hardware
from vrepro.runs import Plan
from vrepro.scenario import parse_scenario

pytestmark = pytest.mark.slow

FAULT = Failure.of(make_cause("gpu_memory_fault", "a fault"), "boot")


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({}, 2, "did not end in a GPU memory fault"),
        ({"failure": FAULT, "hardware": Hardware(gpu="described", device="cpu")}, 2, "no real GPU"),
        ({"failure": FAULT, "hardware": Hardware(gpu="real", gpus=64, device="MI355X")}, 125, "--address"),
    ],
)
def test_only_a_fault_on_real_gpus_is_offered_a_rerun_and_only_where_it_fits(tmp_path, fields, code, words):
    bench, scenario = Bench(tmp_path), parse_scenario("{name: toy, model: m, needs: {gpus: 64}}").resolve()
    bench.behaviour = lambda *_: fields
    bench.run(Plan(scenario, "full"), None, None)
    done = vrepro("locate", "--results", tmp_path)
    assert done.returncode == code and words in done.stderr and not list(tmp_path.glob("*/*/result.json"))
    assert ("vrepro locate" in vrepro("show", "--results", tmp_path).stdout) == (code == 125)


def test_a_detached_run_cannot_be_followed_by_a_rerun():
    done = vrepro("run", "glm-boot", "--detach", "--locate-fault", "--address", "unused.invalid")
    assert done.returncode == 2 and "vrepro locate" in done.stderr
