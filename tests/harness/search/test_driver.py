"""The driver and the journal, under bisects of made-up releases."""

import json
import random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.support.repositories import commit
from vrepro.builds.cache import Cache
from vrepro.diagnose import make_cause
from vrepro.errors import ClusterError, InputError, UntestableError
from vrepro.records import Failure, Metrics, Phase, StepRecord
from vrepro.report.bisect import BisectProgress, print_bisect
from vrepro.report.terminal import console
from vrepro.runs import Plan
from vrepro.scenario import parse_scenario
from vrepro.search.bisect.bisection import BisectTarget
from vrepro.search.bisect.build_range import BuildRange, Revision
from vrepro.search.bisect.plan import BisectPlan
from vrepro.search.bisect.stages import run_bisect
from vrepro.search.driver import Budget, Driver
from vrepro.search.journal import Journal
from vrepro.search.triage.trials import Trials


def number(plan):
    return int(plan.scenario.build.split(".")[1])


@pytest.fixture
def bisect(bench, tmp_path):
    (tmp_path / "probe.py").write_text("")
    scenario = parse_scenario("{name: toy, steps: [{script: probe.py}]}", folder=tmp_path).resolve()

    def bisect(behaviour, first=0, last=12, target=None, find="culprit", tests_from=None, **options):
        bench.behaviour, bench.plans = lambda plan, cancel: behaviour(number(plan)), []
        if behaviour.__code__.co_argcount == 2:
            bench.behaviour = lambda plan, cancel: behaviour(number(plan), cancel)
        builds = tuple(f"0.{minor}.0" for minor in range(first, last + 1))
        line = BuildRange(builds, tuple(map(Revision, builds[1:])))
        base = Plan(scenario.model_copy(update={"tests_from": tests_from}), "full")
        question = BisectPlan(base, line.towards_fix() if find == "fix" else line, target or BisectTarget())
        with BisectProgress(options.get("width", 1)) as progress:
            answer = run_bisect(question, bench.run, bench.store, Cache(), watcher=progress, **options)
        print_bisect(console(), answer)
        return answer

    return bisect


def from_7(minor):
    return "the bug" if minor >= 7 else None


def test_another_failure_is_no_evidence(bisect, capsys):
    answer = bisect(
        lambda minor: "an unrelated crash" if 2 <= minor <= 6 else "the bug" if minor >= 9 else None
    )
    assert (answer.outcome, answer.culprit, answer.candidates) == ("found", "0.9.0", ["0.9.0"])
    assert {run.sign for run in answer.runs if run.title == "an unrelated crash"} == {"skip"}
    shown = capsys.readouterr()
    assert "culprit: 0.9.0" in shown.out and "an unrelated crash" in shown.out and " left" in shown.err


def test_a_failure_in_a_later_step_shows_that_the_aimed_one_passed(bisect):
    later = {
        "failure": Failure.of(make_cause("stall", "an older bug"), "later"),
        "steps": [StepRecord(name="probe", kind="script", verdict="pass")],
    }
    assert bisect(lambda minor: from_7(minor) or later).culprit == "0.7.0"


@pytest.mark.parametrize(("at", "counts_as"), [(Phase.BOOT, "good"), ("boot", "skip")])
def test_a_step_named_boot_is_not_the_servers_boot(bisect, at, counts_as):
    bug = {"failure": Failure.of(make_cause("stall", "the bug"), at)}
    other = {
        "failure": Failure.of(make_cause("stall", "another"), "boot"),
        "metrics": Metrics(boot_seconds=1),
    }
    answer = bisect(lambda minor: bug if minor >= 7 else other if minor else None)
    assert {run.sign for run in answer.runs if run.title == "another"} == {counts_as}


def test_any_failure_takes_changing_signatures_as_one(bisect):
    def changing(minor):
        return "the bug" if minor >= 9 else "the bug, in other words" if minor >= 7 else None

    assert bisect(changing).candidates == ["0.7.0", "0.8.0", "0.9.0"]
    assert bisect(changing, target=BisectTarget(any_failure=True)).culprit == "0.7.0"


def test_a_fix_is_the_first_build_without_the_failure(bisect):
    assert bisect(lambda minor: "the bug" if minor < 5 else None, find="fix").culprit == "0.5.0"


def test_ends_that_behave_the_other_way_round(bisect):
    answer = bisect(lambda minor: "the bug" if minor < 5 else None)
    assert answer.outcome == "bad_at_good" and "--find fix" in answer.reason and len(answer.runs) == 6


def test_an_untestable_bad_end_is_tried_again_when_asked_again(bisect):
    answer = bisect(lambda minor: "cannot download")
    assert answer.outcome == "inconclusive" and "cannot download" in answer.reason
    assert bisect(from_7).culprit == "0.7.0"


def test_a_noisy_metric_is_cut_between_its_ends(bisect):
    dice = random.Random(0)

    def throughput(minor):
        tokens = dice.gauss(8000 if minor >= 4 else 10_000, 200)
        step = StepRecord(
            name="load", kind="requests", verdict="pass", seconds=10, metrics={"output_tokens": tokens}
        )
        return {"steps": [step]}

    answer = bisect(throughput, target=BisectTarget("throughput"))
    assert answer.culprit == "0.4.0" and 850 < answer.threshold < 950


def test_a_metric_that_falls_in_two_steps_says_so(bisect):
    def size(minor):
        return {"metrics": Metrics(kv_cache_tokens=1000 - 300 * (minor >= 3) - 200 * (minor >= 9))}

    answer = bisect(size, target=BisectTarget("kv_cache_tokens"))
    assert answer.culprit == "0.3.0" and "only 60% of the gap" in answer.reason


@pytest.mark.parametrize(
    ("metric", "outcome", "words"),
    [("accuracy", "not_reproduced", "noise"), ("acuracy", "inconclusive", "did you mean 'accuracy'")],
)
def test_a_metric_that_gives_no_threshold(bisect, metric, outcome, words):
    answer = bisect(
        lambda minor: {"metrics": Metrics(accuracy=0.95 - minor / 2000, accuracy_stderr=0.006)},
        target=BisectTarget(metric),
    )
    assert answer.outcome == outcome and words in answer.reason and len(answer.runs) <= 4


def test_a_spent_budget_is_inconclusive_and_a_larger_one_goes_on(bisect, bench):
    first = bisect(from_7, budget=Budget(runs=4))
    assert first.outcome == "inconclusive" and "0.7.0" in first.candidates and len(first.runs) == 4
    second = bisect(from_7)
    assert second.culprit == "0.7.0" and second.runs[:4] == first.runs
    assert len(bench.plans) == len(second.runs) - 4
    assert bisect(from_7) == second and not bench.plans
    assert bisect(from_7, fresh=True).culprit == "0.7.0" and len(bench.plans) == len(second.runs)


def test_earlier_results_count_only_for_the_same_scenario(bisect, bench, tmp_path):
    bisect(from_7)
    narrower = bisect(from_7, first=6, last=7)
    assert narrower.culprit == "0.7.0" and all(run.reused for run in narrower.runs) and not bench.plans
    (tmp_path / "probe.py").write_text("print('another probe')")
    assert not any(run.reused for run in bisect(from_7, first=6, last=7).runs)


@pytest.mark.parametrize("change", ["variable", "data", "vrepro"])
def test_nothing_is_reused_after_a_change_outside_the_scenario(bisect, tmp_path, monkeypatch, change):
    (tmp_path / "probe.py").write_text("open('limit.json')")
    (tmp_path / "limit.json").write_text("7")
    bisect(from_7)
    if change == "variable":
        monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    elif change == "data":
        (tmp_path / "limit.json").write_text("3")
    else:
        monkeypatch.setattr("vrepro.runs.identity._own_code", lambda: "upgraded")
    assert bisect(lambda minor: "the bug" if minor >= 9 else None).culprit == "0.9.0"


@pytest.mark.parametrize(
    "probe",
    [
        "from helpers import check",
        "import helpers.check",
        "from helpers import (\n    check,\n)",
        "sys.path.insert(0, 'helpers')\nimport check",
        "importlib.import_module('helpers.check')",
    ],
)
def test_nothing_is_reused_after_an_edit_in_a_plain_folder_of_helpers(bisect, tmp_path, probe):
    (tmp_path / "probe.py").write_text(probe)
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/check.py").write_text("from . import limits")
    (tmp_path / "helpers/limits.py").write_text("LIMIT = 7")
    bisect(from_7)
    (tmp_path / "helpers/limits.py").write_text("LIMIT = 9")
    assert bisect(lambda minor: "the bug" if minor >= 9 else None).culprit == "0.9.0"


def test_nothing_is_reused_after_an_edit_of_the_checkout_that_holds_the_tests(bisect, bench, tmp_path):
    commit(tmp_path / "held", {"vllm/__init__.py": "", "tests/test_a.py": "LIMIT = 7"})
    bisect(from_7, tests_from=str(tmp_path / "held"))
    assert bisect(from_7, tests_from=str(tmp_path / "held")).culprit == "0.7.0" and not bench.plans
    (tmp_path / "held/tests/test_a.py").write_text("LIMIT = 9")
    answer = bisect(lambda minor: "the bug" if minor >= 9 else None, tests_from=str(tmp_path / "held"))
    assert answer.culprit == "0.9.0"


def test_a_journal_answers_for_a_name_only_while_it_means_the_same_commit(bench, tmp_path):
    file = parse_scenario("{name: toy, model: m, steps: [{idle: 1s}]}")
    method = SimpleNamespace(name="dry", label="dry", file=file, options={}, profile="full")

    def verdict_at_head():
        with Journal(bench.store, "triage", {}) as journal:
            driver, symptom = Driver(bench.run, bench.store, journal, None), Mock(shows_in=bool)
            trials = Trials(driver, bench.cluster, symptom, [])
            return trials.run("fix", method, f"{tmp_path / 'vllm'}@HEAD").result.verdict

    broken = commit(tmp_path / "vllm", {"vllm/__init__.py": ""})
    bench.behaviour = lambda plan, _: "the bug" if plan.scenario.build.endswith(broken) else None
    assert (verdict_at_head(), verdict_at_head(), len(bench.plans)) == ("fail", "fail", 1)
    commit(tmp_path / "vllm", {}, "Fix")
    assert verdict_at_head() == "pass"


def test_runs_that_no_longer_matter_are_cancelled(bisect):
    def slow_far_from_the_culprit(minor, cancel):
        if 20 < minor < 40:
            assert cancel.wait(60)
            return "cannot go on: stopped"
        return from_7(minor)

    answer = bisect(slow_far_from_the_culprit, last=40, width=4)
    assert answer.culprit == "0.7.0" and answer.cancelled
    assert all(run.verdict != "untestable" for run in answer.runs)


def test_a_lost_node_says_nothing_of_the_build(bisect):
    lost = {"failure": Failure.untestable(ClusterError("its node died"), "probe")}
    with pytest.raises(UntestableError, match="3 runs in a row were lost"):
        bisect(lambda minor: lost)
    infra_failures = [lost, lost]
    assert (
        bisect(lambda minor: infra_failures.pop() if minor == 7 and infra_failures else from_7(minor)).culprit
        == "0.7.0"
    )


def test_a_torn_last_line_is_dropped_and_its_run_still_counts(bisect, bench):
    bisect(from_7, budget=Budget(runs=3))
    [path] = bench.store.glob("searches/*/journal.jsonl")
    path.write_bytes(path.read_bytes()[:-9])
    answer = bisect(from_7)
    assert [run.reused for run in answer.runs[:4]] == [False, False, True, False]
    assert [json.loads(line)["type"] for line in path.read_text().splitlines()][-2:] == ["run", "end"]


@pytest.mark.parametrize(
    ("text", "words"), [('{"type": "begin", "format": 2}\n', "newer vrepro"), ("[]\n", ":1 is damaged")]
)
def test_a_journal_that_cannot_be_read_is_refused(tmp_path, text, words):
    with Journal(tmp_path, "a", {}) as journal, pytest.raises(InputError, match="already running"):
        Journal(tmp_path, "a", {})
    journal.path.write_text(text)
    with pytest.raises(InputError, match=words):
        Journal(tmp_path, "a", {})
