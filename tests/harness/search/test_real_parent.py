"""A bisect drops the commits that seem to change nothing that runs, and checks that guess."""

import pytest

from tests.support.repositories import commit
from vrepro.builds.cache import Cache
from vrepro.report.bisect import BisectProgress, print_bisect
from vrepro.report.terminal import console
from vrepro.scenario import parse_scenario
from vrepro.search.bisect.plan import plan_bisect
from vrepro.search.bisect.stages import run_bisect

FILES = [
    "vllm/a.py",
    "vllm/b.py",
    "tools/c",
    "tools/d",
    "vllm/e.py",
    "vllm/prompt.md",
    "vllm/g.py",
    "tools/h",
]


@pytest.mark.parametrize("find", ["culprit", "fix"])
@pytest.mark.parametrize("turn", range(1, len(FILES)), ids=FILES[1:])
def test_the_commit_is_found_whatever_file_it_changes(bench, tmp_path, turn, find):
    commits = [commit(tmp_path / "vllm", {name: "changed\n"}) for name in FILES]

    def behaviour(plan, _):
        is_after = commits.index(plan.scenario.build.partition("@")[2]) >= turn
        return "the bug" if is_after == (find == "culprit") else None

    bench.behaviour = behaviour
    good, bad = (commits[0], commits[-1])[:: 1 if find == "culprit" else -1]
    asked = {"good": good, "bad": bad, "repo": str(tmp_path / "vllm"), "find": find}
    plan = plan_bisect(parse_scenario("{name: s, model: a/b}"), bench.cluster, Cache(), **asked)
    with BisectProgress(1) as progress:
        answer = run_bisect(plan, bench.run, bench.store, Cache(), watcher=progress)
    print_bisect(console(), answer)
    assert (answer.culprit, answer.good, answer.bad) == (commits[turn], good, bad)
    assert {commits[turn - 1], commits[turn]} <= {run.build for run in answer.runs if run.stage != "revert"}
