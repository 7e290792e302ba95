"""With no backend named, searches also try `upstream`, whose bugs the bundled backend hides."""

import pytest

from vrepro.builds.cache import Cache
from vrepro.nights.known import KnownBug, KnownBugs
from vrepro.records import Metrics
from vrepro.report.bisect import BisectProgress, print_bisect
from vrepro.report.minimize import minimized_yaml
from vrepro.report.site.pages import write_site
from vrepro.report.terminal import console
from vrepro.runs import plan_run
from vrepro.scenario import load_scenario, parse_scenario
from vrepro.search.bisect.bisection import BisectTarget
from vrepro.search.bisect.plan import plan_bisect
from vrepro.search.bisect.stages import run_bisect
from vrepro.search.driver import Budget
from vrepro.search.minimize.reduction import Reduction, run_minimize
from vrepro.search.sweep.cells import SweepSelection
from vrepro.search.sweep.night import SweepPolicy, run_sweep

SCENARIO = """
name: toy
model: m
backend: bundled
env: {A: 1, B: 1}
backends: {bundled: {env: {OURS: 1}, expect: {ops: {indexer: bundled/*}}}}
"""


def passes(_):
    return None


def does_not_fit(_):
    return "cannot load the bundled backend"


def from_7(minor):
    return "the bug" if minor >= 7 else None


@pytest.fixture
def toy(tmp_path, monkeypatch):
    releases = [f"0.{minor}.0" for minor in range(10)]
    monkeypatch.setattr("vrepro.search.bisect.history.list_releases", lambda: releases)
    (tmp_path / "toy.yaml").write_text(SCENARIO)
    return str(tmp_path / "toy.yaml")


def behave(bench, **by_backend):
    """Each backend's behaviour is a function of the release's minor number."""
    bench.plans = []
    bench.behaviour = lambda plan, _: by_backend[plan.scenario.backend](int(plan.scenario.build[2]))


def backends_run(bench):
    return list(dict.fromkeys(plan.scenario.backend for plan in bench.plans))


@pytest.fixture
def sweep(bench, toy):
    def sweep(build, bundled=passes, upstream=from_7, policy=None, **choice):
        behave(bench, bundled=bundled, upstream=upstream)
        return run_sweep(SweepSelection([toy], builds=[build], **choice), policy or SweepPolicy(), bench)[0]

    return sweep


@pytest.fixture
def bisect(bench, toy):
    def bisect(bundled, upstream=from_7, budget=None, good="0.1.0", bad="0.9.0", **asked):
        behave(bench, bundled=bundled, upstream=upstream)
        question = plan_bisect(load_scenario(toy), bench.cluster, Cache(), good=good, bad=bad, **asked)
        with BisectProgress(1) as progress:
            answer = run_bisect(question, bench.run, bench.store, Cache(), budget=budget, watcher=progress)
        print_bisect(console(), answer)
        return answer

    return bisect


@pytest.fixture
def minimize(bench, toy):
    def minimize(bundled, budget=None):
        def behaviour(plan, _):
            if plan.scenario.backend == "bundled":
                return bundled
            return "the bug" if "B" in plan.scenario.env else None

        bench.behaviour, bench.plans = behaviour, []
        own, upstream = (
            plan_run(load_scenario(toy), bench.cluster, backend=one) for one in (None, "upstream")
        )
        return run_minimize(Reduction(own, 3, upstream), bench, budget=budget)

    return minimize


@pytest.mark.parametrize(
    ("choice", "backends", "outcome"),
    [
        ({}, ["bundled", "upstream"], "worse"),
        ({"backends": ["bundled"]}, ["bundled"], "no_worse"),
        ({"options": {"settings": ["backend=bundled"]}}, ["bundled"], "no_worse"),
        ({"options": {"settings": ["backend=upstream"]}}, ["upstream"], "worse"),
    ],
)
def test_a_sweep_adds_upstream_unless_a_backend_is_named(sweep, choice, backends, outcome):
    night = sweep("0.7.0", **choice)
    assert ([cell.backend for cell in night.cells], night.outcome) == (backends, outcome)


def test_bundled_nights_carry_over_and_upstream_begins_its_own_series(sweep):
    def size(gib):
        return lambda _: {"metrics": Metrics(kv_cache_gib=gib)}

    sweep("0.1.0", size(100), backends=["bundled"])
    night = sweep("0.2.0", size(90), size(50))
    assert [(change.backend, change.change) for change in night.changes] == [("bundled", "regressed")]
    assert night.accepted == night.cells[1].runs


def test_a_known_bug_matches_under_upstream(sweep):
    night = sweep("0.7.0", policy=SweepPolicy(KnownBugs([KnownBug(title="the bug", scenario="toy")])))
    assert (night.outcome, [remark.backend for remark in night.known]) == ("no_worse", ["upstream"])


def test_each_backends_change_is_bisected_under_that_backend(sweep):
    def from_4(minor):
        return "the bug" if minor >= 4 else None

    sweep("0.1.0", from_4)
    changes = sweep("0.9.0", from_4, policy=SweepPolicy(bisect=True)).changes
    assert {change.backend: change.culprit for change in changes} == {"bundled": "0.4.0", "upstream": "0.7.0"}


@pytest.mark.parametrize(
    ("bundled", "outcome"),
    [
        (passes, "not_reproduced"),
        (does_not_fit, "inconclusive"),
        (lambda minor: "the bug" if minor == 9 else does_not_fit(minor), "inconclusive"),
        (lambda minor: "too old for us" if minor < 3 else None, "bad_at_good"),
    ],
)
def test_a_bisect_goes_on_under_upstream_and_says_so(bisect, bench, capsys, bundled, outcome):
    answer = bisect(bundled)
    assert (answer.culprit, answer.backend) == ("0.7.0", "upstream")
    assert answer.other_backends["bundled"].outcome == outcome
    assert [run.backend for run in answer.runs] == [plan.scenario.backend for plan in bench.plans]
    assert "OURS" not in bench.plans[-1].scenario.env
    shown = capsys.readouterr()
    assert "Going on under upstream" in shown.err and "under bundled" in shown.out
    [page] = write_site(bench.store)[0].parent.glob("searches/*.html")
    assert "under bundled" in page.read_text()


def test_a_fix_and_a_metric_are_followed_under_upstream(bisect):
    def size(minor):
        return {"metrics": Metrics(kv_cache_tokens=1000 - 300 * (minor >= 3))}

    fix = bisect(
        passes, lambda minor: "the bug" if minor < 5 else None, good="0.9.0", bad="0.1.0", find="fix"
    )
    metric = bisect(
        lambda _: size(0),
        size,
        good="0.2.0",
        bad="0.8.0",
        target=BisectTarget("kv_cache_tokens"),
        settings=["env.A=2"],
    )
    assert [(one.culprit, one.backend) for one in (fix, metric)] == [
        ("0.5.0", "upstream"),
        ("0.3.0", "upstream"),
    ]


@pytest.mark.parametrize(
    ("bundled", "asked", "outcome"),
    [
        (from_7, {}, "found"),
        (lambda _: "the bug", {}, "bad_at_good"),
        (passes, {"backend": "bundled"}, "not_reproduced"),
        (passes, {"settings": ["backend=bundled"]}, "not_reproduced"),
        (passes, {"budget": Budget(runs=5)}, "inconclusive"),
    ],
)
def test_a_bisect_stays_under_bundled(bisect, bench, bundled, asked, outcome):
    answer = bisect(bundled, **asked)
    assert (answer.outcome, answer.other_backends, backends_run(bench)) == (outcome, {}, ["bundled"])


def test_a_failure_that_only_bundled_shows_is_not_called_absent(bisect):
    answer = bisect(lambda minor: "our bug" if minor == 9 else does_not_fit(minor), passes)
    assert (answer.outcome, answer.backend) == ("inconclusive", "bundled") and "our bug" in answer.symptom
    assert answer.other_backends["upstream"].outcome == "not_reproduced"


def test_one_budget_covers_both_backends_and_a_killed_bisect_repeats_nothing(bisect, bench):
    def killed(_):
        raise KeyboardInterrupt

    spent = bisect(passes, budget=Budget(runs=20))
    assert (spent.outcome, spent.backend, len(bench.plans)) == ("inconclusive", "upstream", 20)
    with pytest.raises(KeyboardInterrupt):
        bisect(passes, killed)
    answer = bisect(passes)
    assert (answer.culprit, answer.runs[:20], backends_run(bench)) == ("0.7.0", spent.runs, ["upstream"])
    assert len(bench.plans) == len(answer.runs) - 20


@pytest.mark.parametrize(("bundled", "why"), [(None, "passed 3 of 3"), ("cannot load", "cannot load")])
def test_minimize_prints_a_scenario_for_upstream(minimize, bundled, why):
    answer = minimize(bundled)
    left = parse_scenario(text := minimized_yaml(answer)).resolve()
    assert (answer.outcome, answer.backend) == ("minimal", "upstream") and why in text
    assert (left.backend, left.env, left.expect.ops) == ("upstream", {"B": "1"}, {})


def test_minimize_stays_with_a_failure_under_bundled(minimize, bench):
    answer = minimize("our bug")
    assert (answer.title, answer.under_bundled, backends_run(bench)) == ("our bug", None, ["bundled"])


@pytest.mark.parametrize("runs", [2, 3, 5])
def test_one_budget_covers_both_backends_and_minimize_resumes(minimize, bench, runs):
    first = minimize(None, Budget(runs))
    assert (first.outcome, len(first.runs)) == ("unfinished", runs)
    rest = minimize(None)
    assert (rest.outcome, rest.runs[:runs], len(bench.plans)) == (
        "minimal",
        first.runs,
        len(rest.runs) - runs,
    )
