"""`sweep --against`: two builds, and no history."""

from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.support.nights import kinds, kv
from vrepro.records import Metrics, Work
from vrepro.report.gate import gate_markdown
from vrepro.report.junit import junit_xml


@pytest.fixture
def gate(night):
    def gate(theirs, ours, **more):
        """Each is a list of tries; the last repeats."""
        tries = {"0.1.0": list(theirs), "0.2.0": list(ours)}

        def behave(plan):
            left = tries[plan.scenario.build]
            return left.pop(0) if left[1:] else left[0]

        return night(behave, builds=["0.2.0"], against="0.1.0", **more)

    return gate


@pytest.mark.parametrize(
    ("theirs", "ours", "outcome", "changes"),
    [
        ([None], [None], "no_worse", []),
        ([None], ["the bug"], "worse", ["new_failure"]),
        ([None], ["the bug", None], "worse", ["new_failure"]),
        (["the bug"], ["the bug"], "untested", []),
        (["the bug", None], ["the bug"], "worse", ["new_failure"]),
        (["the bug"], ["another bug"], "worse", ["new_failure"]),
        (["the bug"], [None], "no_worse", ["fixed"]),
        ([kv(100)], [kv(90)], "worse", ["regressed"]),
        ([kv(100)], [kv(110)], "no_worse", ["improved"]),
        ([None], ["cannot build"], "untested", []),
        (["cannot build"], [None], "untested", []),
        (["cannot build"], ["cannot build"], "untested", []),
    ],
)
def test_a_gate_gives_the_same_answer_each_time(gate, theirs, ours, outcome, changes):
    for _ in range(2):
        answer = gate(theirs, ours)
        assert (answer.outcome, kinds(answer), answer.accepted) == (outcome, changes, [])


@pytest.mark.parametrize(
    ("theirs", "ours", "outcome"),
    [
        (["the bug"], ["the bug"], "no_worse"),
        ([None], ["the bug", None], "no_worse"),
        (["an earlier crash"], ["the bug"], "no_worse"),
        ([None], ["the bug"], "worse"),
        (["the bug"], ["another crash"], "worse"),
        (["cannot import"], ["cannot import"], "no_worse"),
        (["cannot import"], [None], "no_worse"),
        (["cannot import"], ["another crash"], "untested"),
        ([None], ["cannot import"], "untested"),
        (["cannot build"], ["the bug"], "untested"),
    ],
)
def test_a_gate_reads_the_list_but_lets_no_listed_bug_back_in(gate, bench, theirs, ours, outcome):
    answer = gate(theirs, ours, known=[{"title": "the bug"}, {"title": "cannot import"}])
    suite = ElementTree.fromstring(junit_xml(bench.store, answer))[0]
    assert answer.outcome == outcome
    assert (suite.get("failures"), suite.get("errors")) == (
        str(+(outcome == "worse")),
        str(+(outcome == "untested")),
    )


def test_a_gate_neither_reads_nor_writes_the_nights(gate, night):
    night("the bug")
    assert gate([None], ["the bug"]).outcome == "worse"
    gate([None], ["another bug"])
    assert len(night("the bug").standing) == 1
    assert kinds(night("another bug")) == ["new_failure"]


def test_one_build_with_a_patch_in_a_table_and_junit(night, bench):
    def behave(plan):
        return "a | <b>bug</b>" if plan.scenario.patches and plan.scenario.name == "a" else None

    answer = night(behave, names="ab", builds=(), against="0.1.0", patched=True)
    assert {plan.scenario.build for plan in bench.plans} == {"0.1.0"}
    html = ElementTree.fromstring(
        f"<p>{MarkdownIt('js-default', {'xhtmlOut': True}).render(gate_markdown(answer))}</p>"
    )
    assert [[cell.text for cell in row] for row in html.iter("tr")] == [
        ["Scenario", "Setting", "0.1.0", "0.1.0 + pr.patch", "Difference"],
        ["a", "full, upstream", "pass", "fail", "WORSE: a | <b>bug</b>"],
        ["b", "full, upstream", "pass", "pass", "same"],
    ]
    suite = ElementTree.fromstring(junit_xml(bench.store, answer))[0]
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")


def launches(**by_op):
    sites = [
        {
            "phase": "decode",
            "op": op,
            "file": "vllm/x.py",
            "line": 7,
            "source": "",
            "amounts": {"launches": n},
        }
        for op, n in by_op.items()
    ]
    metrics = Metrics(work={"decode": Work(launches=sum(by_op.values()))})
    return {"metrics": metrics, "files": {"work.jsonl": sites}}


@pytest.mark.parametrize(
    ("tolerance", "outcome", "label"), [("0", "worse", "WORSE"), ("5%", "no_worse", "note")]
)
def test_any_growth_of_work_is_told_with_its_op_and_line(gate, tolerance, outcome, label):
    answer = gate([launches(mm=100)], [launches(mm=100, clone=1)], settings=[f"gates.work={tolerance}"])
    assert answer.outcome == outcome
    [row] = (line for line in gate_markdown(answer).splitlines() if f"| {label}: " in line)
    assert "rose from 100 to 101 launches" in row and "clone at vllm/x.py:7" in row
