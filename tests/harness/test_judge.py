import pytest

from benchmarks.accuracy_gate import measure
from vrepro.diagnose import make_cause
from vrepro.errors import UntestableError
from vrepro.judge.verdict import judge
from vrepro.node.job.spec import blank_evidence
from vrepro.records import Failure, Phase
from vrepro.scenario import parse_scenario


def judged(keys, *, failure=None, ops=None, steps=(), **metrics):
    scenario = parse_scenario("{name: a, model: m, " + keys + "}").resolve()
    evidence = blank_evidence(scenario)
    evidence.failure, evidence.ops = failure, ops or {}
    evidence.metrics = evidence.metrics.model_copy(update=metrics)
    for record, figures in zip(evidence.steps, steps, strict=False):
        record.verdict, record.metrics = "pass", figures
    return judge(scenario, evidence)


@pytest.mark.parametrize(
    ("tokens", "verdict"), [(99, "fail"), (100, "pass"), (201, "fail"), (None, "untestable")]
)
def test_bounds_are_inclusive_and_an_unmeasured_figure_never_passes(tokens, verdict):
    assert (
        judged("expect: {kv_cache_tokens: {min: 100, max: 200}}", kv_cache_tokens=tokens).verdict == verdict
    )


def test_one_missed_expectation_has_one_signature():
    keys = "expect: {kv_cache_gib: {min: 200}, boot_seconds: {max: 9}}"
    first, second = (judged(keys, kv_cache_gib=size, boot_seconds=1).failure for size in (174.95, 3))
    assert first.title == "kv_cache_gib is 174.95, expected >= 200"
    assert (
        first.signature
        == second.signature
        != judged(keys, kv_cache_gib=200, boot_seconds=10).failure.signature
    )


def test_a_crash_comes_before_the_expectations_that_it_broke():
    crash = Failure.of(make_cause("native_crash", "Worker died"), "boot")
    judgement = judged("expect: {kv_cache_gib: {min: 200}}", failure=crash, kv_cache_gib=1)
    assert (judgement.verdict, judgement.failure) == ("fail", crash)
    assert (
        judged("", failure=Failure.untestable(UntestableError("disk full"), Phase.BOOT)).verdict
        == "untestable"
    )


def test_the_lowest_accuracy_counts():
    keys = "steps: [{eval: a}, {eval: b}], expect: {accuracy: {min: 0.9}}"
    judgement = judged(keys, steps=[{"accuracy": 1.0}, {"accuracy": 0.0, "accuracy_label": "b"}])
    assert (judgement.verdict, judgement.metrics.accuracy, judgement.metrics.accuracy_label) == (
        "fail",
        0,
        "b",
    )


def test_a_step_has_expectations_of_its_own():
    keys = "steps: [{name: cold, requests: {}, expect: {largest_chunk: {min: 16384}}}]"
    assert judged(keys, steps=[{"largest_chunk": 16384}]).verdict == "pass"
    assert judged(keys, steps=[{"largest_chunk": 8192}]).failure.step == "cold"


@pytest.mark.parametrize(
    ("backend", "ran", "verdict"),
    [
        ("bundled", ["bundled/torch"], "pass"),
        ("bundled", ["bundled/torch", "vllm"], "fail"),
        ("bundled", [], "fail"),
        ("upstream", [], "untestable"),
    ],
)
def test_every_implementation_that_ran_must_fit(backend, ran, verdict):
    assert (
        judged(f"backend: {backend}, expect: {{ops: {{mla: bundled/*}}}}", ops={"mla": ran}).verdict
        == verdict
    )


def test_the_accuracy_gate_stops_on_a_collapse_and_sees_five_points():
    assert measure(0, 100)[0] == 0
    assert measure(0.05, 40)[0] >= 0.95
    assert measure(0.925, 40)[2] <= 15


@pytest.mark.parametrize(("fusions", "verdict"), [({"a": 4}, "pass"), ({"a": 3}, "fail"), ({}, "untestable")])
def test_a_fusions_matches_can_be_bounded(fusions, verdict):
    assert judged("expect: {fusions: {a: {min: 4}}}", fusions=fusions).verdict == verdict
