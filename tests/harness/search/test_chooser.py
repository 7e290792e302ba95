import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vrepro.search.bisect import priors
from vrepro.search.bisect.build_range import Revision
from vrepro.search.bisect.chooser import BisectVerdict, Chooser


def search(chooser, sign_at, width=1, costs=lambda runs: 1.0):
    runs, rounds = [], 0
    while not chooser.conclusion():
        running = []
        while len(running) < width and (position := chooser.choose(running, costs(runs))) is not None:
            running.append(position)
        assert running and len(runs) < 400
        for position in running:
            chooser.observe(position, sign_at(position))
        runs, rounds = runs + running, rounds + 1
    return chooser.conclusion(), runs, rounds


def steady(culprit, broken=()):
    return lambda at: (
        BisectVerdict.SKIP if at in broken else BisectVerdict.BAD if at >= culprit else BisectVerdict.GOOD
    )


@st.composite
def histories(draw):
    count = draw(st.integers(1, 24))
    weights = draw(st.lists(st.sampled_from([1, 3, 18]), min_size=count, max_size=count))
    broken = draw(st.sets(st.integers(0, count))) - {0, count}
    return weights, draw(st.integers(1, count)), broken, draw(st.integers(1, 4))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(histories())
def test_a_steady_failure_is_narrowed_as_far_as_broken_builds_allow(history):
    weights, culprit, broken, width = history
    conclusion, runs, _ = search(Chooser(weights), steady(culprit, broken), width)
    first = max(at for at in range(culprit) if at not in broken) + 1
    last = min(at for at in range(culprit, len(weights) + 1) if at not in broken)
    assert conclusion.suspects == range(first, last + 1)
    assert conclusion.outcome == ("found" if first == last else "range")
    assert runs[:2] == [len(weights), 0]


def test_a_flaky_failure_is_found_and_its_rate_learned():
    dice, found, rates = random.Random(0), 0, []
    for culprit in range(1, 17):
        chooser = Chooser([1] * 16)
        fails = lambda at: at >= culprit and dice.random() < 0.3  # noqa: B023, E731
        conclusion, _, _ = search(chooser, lambda at: BisectVerdict.BAD if fails(at) else BisectVerdict.GOOD)  # noqa: B023
        found += conclusion.suspects == range(culprit, culprit + 1)
        rates.append(chooser.belief.rates[0])
    assert found >= 15
    assert 0.25 < np.median(rates) < 0.45


@pytest.mark.parametrize(("min_rate", "passes"), [(0.25, 17), (0.5, 7), (1, 1)])
def test_a_failure_that_never_shows_costs_only_runs_of_the_ends(min_rate, passes):
    conclusion, runs, _ = search(Chooser([1] * 9, min_rate=min_rate), lambda at: BisectVerdict.GOOD)
    assert conclusion.outcome == "not_reproduced"
    assert sorted(runs) == [0] + [9] * passes


@pytest.mark.parametrize("rate", [1, 0.5])
def test_a_failure_that_is_everywhere_has_no_culprit(rate):
    dice = random.Random(1)
    conclusion, _, _ = search(
        Chooser([1] * 30), lambda at: BisectVerdict.BAD if dice.random() < rate else BisectVerdict.GOOD
    )
    assert conclusion.outcome == "bad_at_good"


def test_an_untestable_good_end_matters_only_if_nothing_else_passes():
    assert search(Chooser([1] * 8), steady(5, broken={0}))[0].suspects == range(5, 6)
    assert search(Chooser([1] * 8), steady(1, broken={0}))[0].outcome == "inconclusive"


def test_four_nodes_need_far_fewer_rounds():
    rounds = [sum(search(Chooser([1] * 64), steady(k), width)[2] for k in (7, 30, 50)) for width in (1, 4)]
    assert rounds[0] >= 2.5 * rounds[1]


def test_a_right_hint_saves_runs_and_a_wrong_one_does_not_mislead():
    hinted = [18 if number == 21 else 1 for number in range(1, 65)]
    assert len(search(Chooser(hinted), steady(21))[1]) < len(search(Chooser([1] * 64), steady(21))[1])
    assert search(Chooser(hinted), steady(20))[0].suspects == range(20, 21)


def test_dear_builds_are_avoided():
    changes = [Revision(str(number), native=number % 8 == 0) for number in range(1, 65)]

    def compiles(cost):
        costs = lambda runs: priors.costs(changes, {0, 64, *runs}, cost)  # noqa: E731
        searches = (search(Chooser([1] * 64), steady(k), costs=costs) for k in range(1, 65, 5))
        return sum(len({at // 8 for at in runs}) for _, runs, _ in searches)

    assert compiles(10) < compiles(0)


def test_a_run_stops_mattering_once_the_culprit_lies_before_it():
    chooser = Chooser([1] * 64)
    for at in (64, 0, 16):
        chooser.observe(at, steady(10)(at))
    assert chooser.matters(8) and not chooser.matters(48)


def test_files_and_subjects_weigh_commits():
    plain, in_traceback = Revision("a", "Tidy up", ("vllm/ship.py",)), Revision("b", "", ("vllm/x.py",))
    about_rocm = [
        Revision("c", "[ROCm] Go faster", ("vllm/a.py",)),
        Revision("d", "", ("vllm/_aiter_ops.py",)),
    ]
    weights = [priors.weight(change, {"vllm/x.py"}) for change in (plain, *about_rocm, in_traceback)]
    assert weights[0] < weights[1] == weights[2] < weights[3]
    kernel = Revision("e", "", ("csrc/rocm/attention.cu", "docs/index.md"), native=True)
    assert priors.changes_what_runs(kernel, compiled=True)
    assert not priors.changes_what_runs(kernel, compiled=False)
