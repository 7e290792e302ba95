"""Random histories of sweeps, against a model that knows nothing of series, baselines or journals."""

import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from tests.support.bench import Bench
from tests.support.nights import Nights, killed, kv
from vrepro.search.sweep.retention import expired, remove

BRANCH = st.sampled_from(["night", "pr"])


@dataclass(frozen=True)
class Code:
    bug: str | None = None
    kv_cache: int = 1024

    @property
    def outcome(self):
        return self.bug or kv(self.kv_cache, command=["vllm"])


class Team(RuleBasedStateMachine):
    """For each branch: its code, what its last sweep ran, and the KV cache that it last saw."""

    def __init__(self):
        super().__init__()
        self.temporary = tempfile.TemporaryDirectory()
        folder = Path(self.temporary.name)
        self.night = Nights(Bench(folder / "results"), folder)
        self.night.text = "model: m, steps: [{script: {path: probe.py, server: true}}]"
        self.probe = folder / "probe.py"
        self.probe.write_text("x = 0\n")
        self.code = dict.fromkeys(["night", "pr"], Code())
        self.last, self.seen_kv, self.flaked = {}, {}, defaultdict(bool)
        for branch in self.code:
            self.sweep(branch)

    def teardown(self):
        self.temporary.cleanup()

    def run(self, branch, *outcomes, **more):
        return self.night(*outcomes, builds=[f"image:vllm:{branch}"], fresh=True, **more).outcome

    def is_worse(self, branch, code):
        if code.bug:
            return code.bug != self.last.get(branch)
        return code.kv_cache < self.seen_kv.get(branch, 0)

    @rule(
        branch=BRANCH,
        bug=st.sampled_from([None, None, "one bug", "another bug"]),
        factor=st.sampled_from([1, 1, 0.5, 2]),
    )
    def change(self, branch, bug, factor):
        self.code[branch] = Code(bug, max(1, int(self.code[branch].kv_cache * factor)))
        self.sweep(branch)

    @rule()
    def merge(self):
        self.code["night"] = self.code["pr"]
        self.sweep("night")

    @rule(branch=BRANCH)
    def sweep(self, branch):
        code = self.code[branch]
        assert self.run(branch, code.outcome) == ("worse" if self.is_worse(branch, code) else "no_worse")
        self.last[branch] = code.bug
        if not code.bug:
            self.seen_kv[branch] = code.kv_cache

    @rule(branch=BRANCH, bug=st.sampled_from([None, "one bug"]), factor=st.sampled_from([0.5, 1, 2]))
    def try_a_patch(self, branch, bug, factor):
        code = replace(self.code[branch], bug=bug, kv_cache=max(1, int(self.code[branch].kv_cache * factor)))
        assert self.run(branch, code.outcome, patched=True) == (
            "worse" if self.is_worse(branch, code) else "no_worse"
        )

    @rule(branch=BRANCH)
    def flake(self, branch):
        code = self.code[branch]
        if not (code.bug or self.last[branch]) and code.kv_cache == self.seen_kv[branch]:
            outcome = self.run(branch, "one bug", code.outcome)
            assert outcome == "worse" or self.flaked[branch]
            self.flaked[branch] = True

    @rule(branch=BRANCH)
    def kill(self, branch):
        with pytest.raises(KeyboardInterrupt):
            self.run(branch, "a third bug" if self.last[branch] else "another bug", killed)

    @rule(is_comment=st.booleans())
    def edit(self, is_comment):
        self.probe.write_text(self.probe.read_text() + ("# Why.\n" if is_comment else "x += 1\n"))
        if not is_comment:  # The probe now does something else, so no failure of it is known.
            self.last = dict.fromkeys(self.last)

    @rule()
    def prune(self):
        for folder in expired(self.night.bench.store, 0):
            remove(folder)


def play(examples):
    limits = settings(
        max_examples=examples,
        stateful_step_count=25,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(Team), settings=limits)


@pytest.mark.slow
def test_the_first_sweep_to_meet_a_regression_is_red_and_no_other():
    play(12)


@pytest.mark.slow
@pytest.mark.extended
def test_many_more_histories():
    play(150)
