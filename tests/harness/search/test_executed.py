"""A bisect weighs commits by what a failing run executed, and by how steady the failure looks."""

import subprocess
import sys

import pytest

from tests.support.repositories import commit
from vrepro.builds.cache import Cache
from vrepro.records import Hardware, Metrics
from vrepro.scenario import load_scenario
from vrepro.search.bisect.executed import Executed, Reach
from vrepro.search.bisect.history import commit_range
from vrepro.search.bisect.plan import plan_bisect
from vrepro.search.bisect.stages import run_bisect

LAYER = """\
SIZE = {size}
class Layer:
    def forward(self):
        return [{called} for _ in range(2)]
    def unused(self):
        return {unused}
"""


def layer(size=0, called=0, unused=0):
    return {"vllm/layer.py": LAYER.format(size=size, called=called, unused=unused)}


def test_a_commit_weighs_as_much_as_it_comes_near_the_code_that_ran(tmp_path):
    repo, record = tmp_path / "repo", tmp_path / "executed.txt"
    first = commit(repo, layer() | {"vllm/__init__.py": "", "vllm/other.py": ""})
    changes = [layer(called=1), layer(called=1, size=1), layer(1, 1, 1), {"vllm/other.py": "a = 1"}]
    last = [commit(repo, files) for files in changes][-1]
    code = "import sys, vrepro_backends.executed as executed; executed.record_functions(*sys.argv[1:]); "
    code += "from vllm.layer import Layer; Layer().forward()"
    subprocess.run([sys.executable, "-B", "-c", code, record, repo / "vllm"], cwd=repo, check=True)
    commits = commit_range(str(repo), repo, first, last, "culprit").changes
    reach = Executed.read(tmp_path).reach(repo, last, commits, lambda _: False)
    assert reach == [Reach.EXECUTED, Reach.IMPORTED, Reach.NOT_CALLED, Reach.NOT_IMPORTED]


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    repo = tmp_path_factory.mktemp("repo")
    return repo, [commit(repo, {f"vllm/m{number}.py": ""}) for number in range(33)]


@pytest.fixture
def count_runs(bench, history, tmp_path):
    (repo, commits), scenario = history, tmp_path / "s.yaml"
    scenario.write_text("{name: s, model: m}")

    def count_runs(executed=(), title="the bug", **fields):
        def run(plan, progress, cancel):
            is_bad = commits.index(plan.scenario.build.partition("@")[2]) >= 11
            bench.behaviour = lambda *_: title if is_bad else None
            result = bench.run(plan, progress, cancel).model_copy(update=fields)
            lines = "".join(f"vllm/m{number}.py *\n" for number in executed)
            (bench.store / result.id / "executed.txt").write_text(lines)
            return result

        ends = {"good": commits[0], "bad": commits[-1], "repo": str(repo)}
        plan = plan_bisect(load_scenario(str(scenario)), bench.cluster, Cache(), **ends)
        answer = run_bisect(plan, run, bench.store, Cache(), fresh=True)
        assert answer.culprit == commits[11] and answer.confidence >= 0.99
        return len(answer.runs)

    return count_runs


def test_the_record_saves_runs_and_rules_no_commit_out(count_runs):
    assert count_runs(executed=[4, 11, 25]) < count_runs()
    count_runs(executed=[4, 25])


def test_an_exception_on_a_cpu_before_traffic_is_trusted_sooner(count_runs):
    on_cpu = {"hardware": Hardware(gpu="described", device="cpu")}
    assert count_runs(**on_cpu) < count_runs() == count_runs(**on_cpu, metrics=Metrics(boot_seconds=9))


def test_on_real_gpus_only_a_programming_error_before_traffic_is_trusted_sooner(count_runs):
    real, slip = {"hardware": Hardware(gpu="real", gpus=8, device="MI355X")}, "AttributeError: no 'topk'"
    wary = count_runs(**real, title="RuntimeError: rank 3 did not answer")
    assert count_runs(**real, title=slip) <= wary - 2
    assert count_runs(**real, title=slip, metrics=Metrics(boot_seconds=9)) == wary
