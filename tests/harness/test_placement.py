"""The queue, and telling a bad node from a bad build, on made-up nodes."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.command import wait_until
from vrepro.cluster.bad_nodes import BadNodes
from vrepro.cluster.nodes import Node, Use
from vrepro.cluster.queue import PlacementRequest, Queue
from vrepro.diagnose import make_cause
from vrepro.errors import ClusterError, RunCancelledError, UnfitNodeError, UntestableError
from vrepro.gpus import Gpus
from vrepro.records import BuildRecord, Failure, Result
from vrepro.runs.blame import Blame
from vrepro.runs.job import Job
from vrepro.runs.plan import Plan
from vrepro.runs.runner import Runner
from vrepro.scenario import parse_scenario
from vrepro.scenario.schema import Needs
from vrepro.store.folders import read_result

ERRORS = {"lost": ClusterError, "unfit": UnfitNodeError, "cancelled": RunCancelledError}


def node(name, model="MI355X", **used_by):
    return Node(name, name, Gpus(8, name=model), 64, {job: Use(gpus, 1) for job, gpus in used_by.items()})


def place(queue, job, gpus, on_wait=lambda _: None, **needs):
    return queue.place(job, PlacementRequest(Needs(gpus=gpus, **needs)), on_wait, threading.Event())


def test_the_tightest_node_of_the_right_kind_that_is_not_marked():
    nodes = [node("empty"), node("half", theirs=4), node("other", "MI350X", theirs=6), node("bad", theirs=6)]
    queue = Queue(lambda: nodes, lambda name: name == "bad")
    with place(queue, "a", 2, accelerator="MI355X") as [first], place(queue, "b", 4) as [second]:
        assert (first.name, second.name) == ("half", "empty")
    with pytest.raises(UntestableError, match="no live node"), place(queue, "c", 1, accelerator="MI300X"):
        pass


def test_a_small_run_does_not_starve_a_large_one_that_came_first():
    queue, order, waits = Queue(lambda: [node("only")], lambda _: False), [], []

    def run(job, gpus):
        with place(queue, job, gpus, waits.append):
            order.append(job)

    with ThreadPoolExecutor() as pool, place(queue, "running", 4):
        for job, gpus in (("large", 8), ("small", 1)):
            pool.submit(run, job, gpus)
            wait_until(lambda job=job: len(waits) == ("large", "small").index(job) + 1, 10)
    assert (order, waits[:2]) == (["large", "small"], ["for 8×GPU; 0 ahead", "for 1×GPU; 1 ahead"])


def blame(outcomes, nodes=("a", "b", "c")):
    """`outcomes` gives, by node, what its runs do. Returns the last result, the nodes run and the marks."""
    cluster = SimpleNamespace(
        workers=lambda: [node(name, "MI350X" if name == "old" else "MI355X") for name in nodes],
        bad_nodes=BadNodes(),
    )
    turns, ran = {name: itertools.cycle(outcomes.get(name, ["pass"])) for name in nodes}, []

    def run_on(among):
        ran.append(min(among or nodes[:1]))
        verdict, _, title = next(turns[ran[-1]]).partition(": ")
        error = ERRORS.get(verdict, UntestableError)(title or "the bug")
        return Result.model_construct(
            verdict="untestable" if verdict in ERRORS else verdict,
            failure=None if verdict == "pass" else Failure.untestable(error, None),
            ray_node=ran[-1],
            content="c",
            build=BuildRecord(spec="1"),
        )

    judge, needs = Blame(cluster), Needs(gpus=8)
    result = judge.run_where_testable(run_on, needs)
    result = judge.second_opinion(result, run_on, needs) or result
    return result.verdict, "".join(ran), list(cluster.bad_nodes.reasons)


def test_a_node_is_blamed_only_for_what_it_alone_always_does():
    assert blame({"a": ["fail"]}) == ("pass", "abababab", ["a"])
    assert blame({"a": ["fail"], "b": ["fail"]}) == ("fail", "ab", [])
    assert blame({"a": ["fail", "pass"]}) == ("fail", "aba", [])
    assert blame({"old": ["fail"]}, nodes=("old", "b")) == ("fail", "old", [])


def test_an_untestable_run_moves_on_until_two_nodes_agree():
    assert blame({"a": ["untestable: no space left"]}) == ("pass", "ab", ["a"])
    assert blame(dict.fromkeys("abc", ("untestable: does not build",))) == ("untestable", "ab", [])
    assert blame(dict.fromkeys("ab", ("lost",))) == ("pass", "abc", [])


def test_retries_go_by_a_failures_origin_and_not_by_its_words():
    assert blame(dict.fromkeys("ab", ("unfit",))) == ("pass", "abc", ["a", "b"])
    assert blame({"a": ["cancelled"]}) == ("untestable", "a", [])
    for words in ("the node is unfit", "the job was stopped", "cannot reach Ray"):
        assert blame(dict.fromkeys("abc", (f"untestable: {words}",))) == ("untestable", "ab", [])


@pytest.mark.parametrize(
    ("is_cancelled", "in_a_sweep", "verdict"),
    [(True, False, "untestable"), (False, False, "fail"), (True, True, "fail")],
)
def test_a_failure_counts_unless_its_check_elsewhere_was_cancelled(
    tmp_path, monkeypatch, is_cancelled, in_a_sweep, verdict
):
    def run(job, among, cancel):
        job._node = min(among or ["a"])
        job.give_up(RunCancelledError("stopped"))
        if job._node == "a":
            job._evidence.failure = Failure.of(make_cause("python_exception", "the bug"), "idle")
        elif is_cancelled:
            cancel.set()

    monkeypatch.setattr(Job, "run", run)
    cluster = SimpleNamespace(workers=lambda: [node("a"), node("b")], bad_nodes=BadNodes())
    plan = Plan(parse_scenario("{name: s, steps: [{idle: 0}]}").resolve(), "full", failure_stands=in_a_sweep)
    result = Runner(cluster, tmp_path, confirms_on_other_nodes=True).run(plan)
    assert (result.ray_node, [attempt.node for attempt in result.attempts]) == ("a", ["b"])
    assert result.verdict == read_result(tmp_path / result.id).verdict == verdict
    assert "the bug" in result.failure.title
