"""Random sweeps that share a store, against a model that remembers none of them."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from tests.support.bench import Bench
from tests.support.nights import Nights, kv
from tests.support.repositories import commit
from vrepro.nights.retention import expired, remove
from vrepro.process.tools import git

BUG = st.sampled_from(["", "", "one bug", "another bug", "cannot run"])
BUILD = st.sampled_from(["{}@main", "{}@main", "{}@main~1", "{}@HEAD", "{}"])
CODE = "vllm/__init__.py"


class Team(RuleBasedStateMachine):
    """A run's fate is written in the build's code, in the probe, or in an exported variable."""

    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.variables = self.cleanup.enter_context(pytest.MonkeyPatch.context())
        self.night = Nights(Bench(folder / "results"), folder)
        self.night.text = "model: m, steps: [{script: {path: probe.py, server: true}}]"
        self.repo, self.probe, self.exported, self.known = folder / "vllm", folder / "probe.py", "", []
        self.probe.write_text("")
        for _ in range(2):
            commit(self.repo, {CODE: ""})
        git(self.repo, "branch", "-M", "main")

    def teardown(self):
        self.cleanup.close()

    def fate(self, build):
        rev = build.partition("@")[2]
        code = git(self.repo, "show", f"{rev}:{CODE}") if rev else (self.repo / CODE).read_text()
        return code or self.exported or self.probe.read_text()

    def outcome(self, plan):
        return self.fate(plan.scenario.build) or kv(100, command=["vllm"])

    def run(self, build, *outcomes, **more):
        known = [{"title": title} for title in self.known]
        return self.night(
            *outcomes, names="ab", builds=[build.format(self.repo)], known=known, **more
        ).outcome

    @rule(bug=BUG, is_committed=st.booleans())
    def edit_the_checkout(self, bug, is_committed):
        (self.repo / CODE).write_text(bug)
        if is_committed:
            commit(self.repo, {})

    @rule(bug=BUG)
    def edit_the_probe(self, bug):
        self.probe.write_text(bug)

    @rule(bug=BUG)
    def export(self, bug):
        self.exported = bug
        self.variables.setenv("VLLM_TOY", bug)

    @rule(known=st.lists(BUG.filter(bool), max_size=1))
    def edit_the_list(self, known):
        self.known = known

    @rule(build=BUILD, patched=st.booleans())
    def sweep(self, build, patched):
        fate = self.fate(build)
        red = "untested" if fate == "cannot run" else "worse"
        expected = "no_worse" if fate in ("", *self.known) else red
        assert self.run(build, self.outcome, patched=patched) == expected

    @rule(build=BUILD)
    def sweep_twice(self, build):
        for _ in range(2):
            self.sweep(build, False)

    @rule(build=BUILD, against=BUILD)
    def gate(self, build, against):
        is_green = self.run(build, self.outcome, against=against.format(self.repo)) == "no_worse"
        if (fate := self.fate(build)) not in ("", *self.known):
            assert not is_green
        elif fate == self.fate(against):
            assert is_green

    @rule(build=BUILD)
    def flake(self, build):
        if not self.fate(build):
            assert self.run(build, "a flake", self.outcome, fresh=True) == "worse"

    @rule(build=BUILD)
    def kill(self, build):
        def until_b(plan):
            if plan.scenario.name == "b":
                raise KeyboardInterrupt
            return self.outcome(plan)

        with pytest.raises(KeyboardInterrupt):
            self.run(build, until_b)

    @rule()
    def prune(self):
        for folder in expired(self.night.bench.store, 0) if self.night.bench.store.exists() else ():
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
def test_an_unlisted_failure_is_never_green_and_a_sound_build_always_is():
    play(8)


@pytest.mark.slow
@pytest.mark.extended
def test_many_more_histories():
    play(150)
