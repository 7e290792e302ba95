"""A bisect on AMD GPUs spares them: it prefers commits with a wheel, and can search dry first."""

import pytest

from tests.support.repositories import commit
from vrepro.builds.cache import Cache
from vrepro.errors import InputError
from vrepro.gpus import Gpus
from vrepro.records import Hardware
from vrepro.report.bisect import BisectProgress, print_bisect
from vrepro.report.terminal import console
from vrepro.scenario import load_scenario
from vrepro.search.bisect import wheels
from vrepro.search.bisect.plan import plan_bisect
from vrepro.search.bisect.stages import run_bisect

CULPRIT = 13


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Every second commit changes a kernel."""
    repo = tmp_path_factory.mktemp("repo")
    files = ({"csrc/k.cu": str(number // 2), f"vllm/m{number}.py": ""} for number in range(32))
    return repo, [commit(repo, one) for one in files]


@pytest.fixture
def bisect(bench, history, tmp_path, monkeypatch):
    repo, commits = history
    monkeypatch.setattr("vrepro.cluster.cluster.local_gpus", lambda: Gpus(8, "amd", "MI355X"))
    (tmp_path / "s.yaml").write_text("{name: s, model: a/b, needs: {gpus: 8}}")

    def number(plan):
        return commits.index(plan.scenario.build.partition("@")[2])

    def bisect(dry_from=99, dry_title="the bug", nightlies=(), **asked):
        def behaviour(plan, _):
            first, title = (dry_from, dry_title) if plan.scenario.dry else (CULPRIT, "the bug")
            is_bad = number(plan) >= first and not plan.scenario.patches
            return title if is_bad else {"hardware": Hardware(device="MI355X")}

        bench.behaviour = behaviour
        monkeypatch.setattr(wheels, "find_wheel", lambda name, _: commits.index(name) in nightlies)
        ends = {"good": commits[0], "bad": commits[-1], "repo": str(repo)}
        plan = plan_bisect(load_scenario(str(tmp_path / "s.yaml")), bench.cluster, Cache(), **ends, **asked)
        with BisectProgress(1) as progress:
            answer = run_bisect(plan, bench.run, bench.store, Cache(), watcher=progress)
        print_bisect(console(), answer)
        assert answer.culprit == commits[CULPRIT]
        on_gpus = [number(plan) for plan in bench.plans if not (plan.scenario.dry or plan.scenario.patches)]
        return answer, on_gpus

    return bisect


def test_the_range_is_narrowed_among_wheels_before_anything_is_compiled(bisect):
    answer, tried = bisect(nightlies=(5, 11, 18, 25))
    borrowers = {4, 5, 10, 11, 18, 19, 24, 25}
    assert "8 of the 32 builds have a ROCm wheel or can borrow one." in answer.notes
    assert set(tried[2:4]) <= borrowers
    assert all(11 < number < 18 for number in set(tried) - borrowers - {0, 31})


def test_a_failure_that_also_shows_dry_is_offered_there(bisect, capsys):
    answer, _ = bisect(dry_from=CULPRIT)
    assert capsys.readouterr().err.count("--dry-first") == 1
    assert "also shows in a dry run" in " ".join(answer.notes)
    assert [run.stage for run in answer.runs].count("dry") == 1


def test_another_failure_in_the_dry_run_is_no_lead(bisect, capsys):
    answer, _ = bisect(dry_from=3, dry_title="something else", dry_first=True)
    assert "No dry run showed this failure" in " ".join(answer.notes)
    assert "--dry-first" not in capsys.readouterr().err


def test_after_a_dry_search_the_gpus_only_confirm(bisect):
    _, tried = bisect(dry_from=CULPRIT, dry_first=True)
    assert set(tried) == {0, CULPRIT - 1, CULPRIT, 31} and len(tried) <= 5


def test_the_gpus_overrule_a_wrong_dry_answer(bisect):
    bisect(dry_from=20, dry_first=True)


def test_dry_first_needs_gpus_to_spare(bisect):
    with pytest.raises(InputError, match="--profile dry"):
        bisect(dry_first=True, profile="dry")
