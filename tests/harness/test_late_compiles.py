"""From the worker's own reports to the verdict."""

import pytest

from vrepro.judge.verdict import judge
from vrepro.node.job.spec import blank_evidence
from vrepro.node.server.events import apply_events
from vrepro.scenario import parse_scenario
from vrepro_backends import events

SCENARIO = parse_scenario("{name: a, model: m, expect: {late_compiles: {max: 0}}}").resolve()


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    monkeypatch.setenv("VREPRO_EVENTS", str(tmp_path / "events"))
    events.compiled_late.cache_clear()

    def outcome(**in_the_log):
        evidence = blank_evidence(SCENARIO)
        evidence.metrics.late_kernels = in_the_log
        apply_events(tmp_path / "events", evidence)
        return judge(SCENARIO, evidence).verdict, evidence.metrics.late_kernels

    return outcome


def test_none_can_be_expected_only_of_a_worker_that_watched(outcome):
    assert outcome() == ("untestable", {})
    events.compiles_watched()
    assert outcome() == ("pass", {})


def test_a_kernel_counts_once_from_its_first_late_compile(outcome):
    events.compiled_late("ops.route", "capture")
    events.compiles_watched()
    events.compiled_late("ops.route", "serving")
    assert outcome(route="serving", sample="serving") == (
        "fail",
        {"ops.route": "capture", "sample": "serving"},
    )
