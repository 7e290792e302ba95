import random

import pytest

from benchmarks.minimize_calibration import measure
from vrepro.diagnose import make_cause
from vrepro.records import Failure
from vrepro.report.minimize import minimized_yaml
from vrepro.runs import Plan
from vrepro.scenario import parse_scenario
from vrepro.search.driver import Budget
from vrepro.search.minimize.reduction import Reduction, run_minimize

SCENARIO = """
name: big
model: m
needs: {gpus: 8}
env: {A: 1, B: 1, C: 1, HF_TOKEN: opensesame1}
flags:
  tensor-parallel-size: 8
  max-num-batched-tokens: 16384
  block-size: 64
  compilation-config: {cudagraph_mode: FULL, level: 3}
steps:
  - {requests: {count: 3}}
  - {idle: 5}
  - {requests: {count: 40, concurrency: 16, prompt_tokens: 20000, shared_prefix_tokens: 900}}
  - {eval: gsm8k}
expect: {accuracy: {min: 0.9}}
"""


def the_bug(scenario):
    traffic, flags = scenario.named_steps["requests-3"].requests, scenario.flags
    if flags.get("block-size") and "C" not in scenario.env:
        return {"failure": Failure.of(make_cause("invalid_config", "block-size needs C"), "boot")}
    if (
        "B" in scenario.env
        and flags.get("compilation-config", {}).get("cudagraph_mode")
        and flags.get("tensor-parallel-size", 1) >= 4
        and traffic.prompt_tokens.max > 3000
        and traffic.first <= 7 < traffic.first + traffic.count
    ):
        return {"failure": Failure.of(make_cause("gpu_memory_fault", "a fault"), "requests-3")}
    return None


@pytest.fixture
def minimize(bench):
    def minimize(behaviour, **options):
        bench.behaviour, bench.plans = lambda plan, _: behaviour(plan.scenario), []
        return run_minimize(Reduction(Plan(parse_scenario(SCENARIO).resolve(), "full"), 8), bench, **options)

    return minimize


@pytest.mark.parametrize(("rate", "width"), [(1, 1), (1, 4), pytest.param(0.6, 1, marks=pytest.mark.slow)])
def test_only_what_the_failure_needs_is_left(minimize, rate, width):
    luck = random.Random(1)
    answer = minimize(lambda scenario: the_bug(scenario) if luck.random() < rate else None, width=width)
    text = minimized_yaml(answer)
    left = parse_scenario(text).resolve()
    [traffic] = [step.requests for step in left.steps]
    assert answer.outcome == "minimal" and the_bug(left) and "opensesame" not in text
    assert left.env == {"B": "1"} and left.needs.gpus == 4
    assert left.flags == {"tensor-parallel-size": 4, "compilation-config": {"cudagraph_mode": "FULL"}}
    assert (traffic.first, traffic.count, traffic.concurrency, traffic.shared_prefix_tokens) == (7, 1, 1, 0)
    assert 3000 < traffic.prompt_tokens.max <= 3150
    assert "threshold: flags.tensor-parallel-size fails at 4, and not at 2" in text


def test_a_spent_budget_gives_the_smallest_so_far_and_resumes(minimize, bench):
    first = minimize(the_bug, budget=Budget(6))
    assert (first.outcome, len(first.runs)) == ("unfinished", 6) and the_bug(
        parse_scenario(minimized_yaml(first)).resolve()
    )
    rest = minimize(the_bug)
    assert (rest.outcome, rest.runs[:6], len(bench.plans)) == ("minimal", first.runs, len(rest.runs) - 6)


def test_a_scenario_that_does_not_fail_is_not_shrunk(minimize):
    passing, unfit = minimize(lambda _: None), minimize(lambda _: "cannot build")
    assert (passing.outcome, passing.scenario, len(passing.runs)) == ("not_reproduced", None, 8)
    assert (unfit.outcome, unfit.title) == ("untestable", "cannot build")


def test_two_of_twelve_knobs():
    right, _, most = measure(1.0, False, 40)
    assert right == 1 and most <= 30
    assert measure(0.5, False, 60)[0] >= 0.95
