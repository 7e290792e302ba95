"""A sweep is green only if all that was asked for ran, and each failure or loss is listed or accepted."""

import io
from xml.etree import ElementTree

import pytest
from rich.console import Console

from tests.support.command import vrepro
from tests.support.nights import kinds, kv
from vrepro.diagnose import make_cause
from vrepro.errors import ClusterError
from vrepro.nights.retention import expired, remove
from vrepro.records import Failure, Metrics, StepRecord
from vrepro.report.junit import junit_xml
from vrepro.report.sweep import headline, print_sweep

pytestmark = pytest.mark.slow

BUG = Failure.of(make_cause("python_exception", "the bug"), "s")
LISTED = [{"title": "the bug"}]


def printed(sweep):
    print_sweep(Console(file=(text := io.StringIO()), markup=False, soft_wrap=True), sweep)
    return text.getvalue()


def junit(bench, sweep):
    suite = ElementTree.fromstring(junit_xml(bench.store, sweep))[0]
    return [int(suite.get(name)) for name in ("failures", "errors", "skipped")]


@pytest.mark.parametrize("outcome", ["the bug", kv(50)], ids=["failure", "loss"])
def test_what_nobody_listed_is_red_every_night_and_news_once(night, bench, outcome):
    night(kv(100))
    first = night(outcome)
    for _ in range(3):
        later = night(outcome)
        assert (later.outcome, later.changes, junit(bench, later)) == ("worse", [], [1, 0, 0])
        assert headline(later) == "1 standing" and "; since 20" in printed(later)
        assert first.started <= later.standing[0].first_seen
        assert (later.standing[0].first_seen - first.started).total_seconds() < first.seconds + 0.1
        for folder in expired(bench.store, 0):
            remove(folder)


@pytest.mark.parametrize("title", ["the bug: 'a' #1 [b] " + "long " * 40, "cannot import amd-quark"])
def test_the_printed_entry_lists_the_bug_and_no_other(night, bench, tmp_path, title):
    text = printed(night(title))
    (file := tmp_path / "bugs.yaml").write_text(text[text.index("bugs:\n") :].partition("\n\n")[0])
    listed = night(title, known=file)
    assert (listed.outcome, junit(bench, listed)) == ("no_worse", [0, 0, 1])
    assert night(title, known=file, names=["other"]).outcome != "no_worse"
    assert night(f"{title[:9]} else", known=file).outcome != "no_worse"


def test_an_entry_that_excuses_nothing_is_reported(night):
    known = [*LISTED, {"title": "elsewhere", "scenario": "other"}]
    gone = night(None, known=known)
    assert gone.outcome == "no_worse" and "can go:\nthe bug\n\n" in printed(gone)
    assert night("the bug", known=known).unseen == night("an earlier crash", known=known).unseen == []


def test_one_untestable_scenario_is_enough_and_is_news_once(night, bench):
    def by_name(**outcomes):
        return night(lambda plan: outcomes[plan.scenario.name], names="ab")

    by_name(a=None, b=None)
    nights = [by_name(a=None, b="cannot run") for _ in range(2)]
    assert [(one.outcome, junit(bench, one)) for one in nights] == [("untested", [0, 1, 0])] * 2
    assert [len(one.news.untestable) for one in nights] == [1, 0]


def test_only_a_profile_that_never_ran_here_and_that_nobody_named_is_excused(night, bench, monkeypatch):
    def behave(plan):
        lacking = bench.cluster.lacks(plan.scenario.needs)
        return lacking and {"failure": Failure.untestable(ClusterError(lacking), None)}

    def sweep(*names, **more):
        (night.folder / "large.yaml").write_text("{name: large, model: m, needs: {gpus: 8}}")
        return night(behave, names=names, files=[night.folder / "large.yaml"], **more).outcome

    assert [sweep("small"), sweep("small", profile="full"), sweep()] == ["no_worse", "untested", "untested"]
    with monkeypatch.context() as patch:
        patch.setattr(bench.cluster, "lacks", lambda _: None)
        sweep("small")
    assert sweep("small") == "untested"


def test_a_listed_failure_does_not_hide_a_loss(night, bench, tmp_path):
    assert len(night(kv(100, failure=BUG), known=LISTED).accepted) == 1
    losses = [night(kv(50, failure=BUG), known=LISTED) for _ in range(2)]
    assert [one.outcome for one in losses] == ["worse", "worse"]
    accept = ("baseline", "--accept", losses[1].cells[0].runs[0], "--results", bench.store)
    assert " ".join(accept[:3]) in printed(losses[1])
    assert vrepro(*accept, cwd=tmp_path).returncode == 2
    assert vrepro(*accept, "--known", tmp_path / "known.yaml").returncode == 0
    assert night(kv(50, failure=BUG), known=LISTED).outcome == "no_worse"
    assert night(kv(50, failure=BUG)).outcome == "worse"


@pytest.mark.parametrize("metrics", [Metrics(kv_cache_gib=100), Metrics(fusions={"all_reduce": 5})])
def test_a_metric_that_is_no_longer_measured_is_not_green(night, metrics):
    night({"metrics": metrics})
    assert [night(None).outcome for _ in range(2)] == ["untested"] * 2


def test_a_listed_miss_does_not_hide_an_expectation_that_was_not_measured(night):
    night.text = "model: m, steps: [{idle: 1s}], expect: {kv_cache_gib: {min: 200}, weights_gib: {max: 9}}"
    ran = kv(100, steps=[StepRecord(name="idle-1", kind="idle", verdict="pass")], judged=True)
    assert night(ran, known=[{"title": "kv_cache_gib"}]).outcome == "untested"


def test_a_listed_gap_does_not_hide_what_was_missed_before_it(night):
    night.text = "model: m, steps: [{idle: 1s}], expect: {kv_cache_gib: {min: 200}}"
    gap = Failure.of(make_cause("environment", "cannot go on"), "idle-1")
    ran = kv(100, steps=[StepRecord(name="idle-1", kind="idle")], failure=gap, judged=True)
    assert kinds(night(ran, known=[{"title": "cannot go on"}])) == ["new_failure"]


@pytest.mark.parametrize("file", ["result.json", "accepted.json"])
def test_a_damaged_baseline_is_not_replaced_in_silence(night, bench, file):
    [baseline] = night(kv(100)).accepted
    (bench.store / baseline / file).write_text("{")
    assert [(one.outcome, one.accepted) for one in (night(kv(50)), night(kv(50)))] == [("untested", [])] * 2


def test_the_gains_of_one_metric_do_not_hide_the_slow_decline_of_another(night):
    def ran(gib, matches):
        return night({"metrics": Metrics(kv_cache_gib=gib, fusions={"all_reduce": matches})}).outcome

    assert [ran(100, 1), ran(99.3, 2), ran(98.6, 3)] == ["no_worse", "no_worse", "worse"]


def pytest_step(**outcomes):
    records = [{"step": "s", "test": test, "outcome": outcome} for test, outcome in outcomes.items()]
    step = StepRecord(name="s", kind="pytest", verdict="pass", metrics={"passed": 1})
    return {"steps": [step], "files": {"tests.jsonl": records}}


@pytest.mark.parametrize(
    ("after", "outcome"),
    [
        ({"a": "passed", "b": "skipped"}, "untested"),
        ({"a": "passed", "b": "skipped", "c": "passed"}, "untested"),
        ({"a": "passed"}, "untested"),
        ({"a": "passed", "renamed": "passed"}, "no_worse"),
        ({"a": "passed", "b": "passed", "c": "skipped"}, "no_worse"),
    ],
)
def test_a_test_that_passed_must_still_run(night, after, outcome):
    night(pytest_step(a="passed", b="passed"))
    assert [night(pytest_step(**after)).outcome for _ in range(2)] == [outcome] * 2
