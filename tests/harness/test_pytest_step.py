"""The pytest step, with real pytest under this Python, on made checkouts."""

import asyncio
import io
import json
import sys
from pathlib import Path

import pytest

from tests.support.repositories import commit
from vrepro.builds import Build
from vrepro.builds.cache import Cache
from vrepro.builds.sources import copy_sources
from vrepro.errors import InputError, UntestableError
from vrepro.node.health.hardware import allocate_gpus
from vrepro.node.job.channel import Channel, read_frame
from vrepro.node.job.step_context import NodeStepContext
from vrepro.node.server.launch import plan_launch
from vrepro.records import Failure
from vrepro.scenario import Scenario, parse_scenario
from vrepro.steps.base import Action
from vrepro.steps.failures import FailedError

pytestmark = pytest.mark.slow  # The first run installs pytest in the cache.

TESTS = """\
import os, time, pytest
from vllm import count

def test_passes(): assert count(16) == 1
@pytest.mark.parametrize("tokens", [17, 33])
def test_fails(tokens): assert count(tokens) * 16 >= tokens, "the last block is lost"
def test_skips(): pytest.skip("needs two GPUs")
@pytest.mark.xfail
def test_is_expected_to_fail(): assert False
def test_needs_a_package(): import no_such_package
def test_leaves(): os._exit(0)
def test_stops_pytest(): pytest.exit("enough", returncode=0)
@pytest.fixture
def stopper(): pytest.exit("enough", returncode=0)
def test_stops_in_a_fixture(stopper): pass
def test_hangs(): print("is hanging"); time.sleep(600)
def test_faults():
    os.write(2, b"Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x2. Reason: Unknown.\\n")
    os.abort()
"""
FILES = {
    "vllm/__init__.py": "def count(tokens):\n    return tokens // 16\n",
    "tests/test_a.py": TESTS,
    "tests/test_newer_api.py": "from vllm import not_there_yet\n",
    "tests/test_broken.py": "undefined_name\n",
}
A = "tests/test_a.py::test_"


async def step(work, output):
    """With an `output`, it is cancelled once the hanging test has begun."""
    task = asyncio.ensure_future(work)
    while output and not task.done():
        frames = filter(None, map(read_frame, output.getvalue().decode().splitlines()))
        if b"is hanging" in b"".join(frame.get("data", b"") for frame in frames):
            task.cancel()
        await asyncio.sleep(0.1)
    await task


@pytest.fixture
def run(tmp_path_factory):
    """Gives the step's failure, its metrics and its outcome for each test."""
    commit(checkout := tmp_path_factory.mktemp("vllm"), FILES)

    def run(*arguments, cancel=False, **keys):
        scenario, output = (
            Scenario(name="s", steps=[{"name": "t", "pytest": list(arguments)}], **keys),
            io.BytesIO(),
        )
        build = Build(str(checkout), "pytest-step", Path(sys.executable), checkout / "vllm", checkout)
        channel, failure = Channel(output), None
        with Cache() as cache:
            launch = plan_launch(
                scenario, build, allocate_gpus(scenario), cache, tmp_path_factory.mktemp("scratch")
            )
            context = NodeStepContext("t", scenario, launch, channel, None, {}, sys.version.split()[0])
            try:
                asyncio.run(step(scenario.steps[0].action.run(context), cancel and output))
            except asyncio.CancelledError:
                assert cancel
            except FailedError as error:
                failure = Failure.of(error.cause, "t")
            except UntestableError as error:
                failure = Failure.untestable(error, "t")
        channel.finish({})
        frames = filter(None, map(read_frame, output.getvalue().decode().splitlines()))
        lines = b"".join(frame["data"] for frame in frames if frame.get("name") == "tests.jsonl").splitlines()
        return failure, context.metrics, {one["test"]: one["outcome"] for one in map(json.loads, lines)}

    return run


def test_the_first_failing_test_and_its_cause_are_the_title_and_the_signature(run):
    failure, metrics, outcomes = run(f"{A}passes", f"{A}needs_a_package", f"{A}fails", f"{A}skips")
    assert failure.title.startswith(f"{A}fails[17]: AssertionError: the last block is lost")
    assert (metrics.passed, metrics.failed, metrics.skipped) == (1, 3, 1)
    assert (outcomes[f"{A}passes"], outcomes[f"{A}fails[33]"]) == ("passed", "failed")
    assert run(f"{A}fails[17]")[0].signature == failure.signature != run(f"{A}fails[33]")[0].signature


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        (
            [f"{A}skips", f"{A}is_expected_to_fail"],
            "environment",
            "every test was skipped: Skipped: needs two",
        ),
        ([f"{A}passes", f"{A}stops_in_a_fixture", f"{A}fails"], "environment", "did not finish"),
        ([f"{A}passes", f"{A}absent"], "environment", "ran no test"),
        ([f"{A}passes", f"{A}leaves"], "native_crash", f"{A}leaves: pytest exited with code 0 early"),
        ([f"{A}faults"], "gpu_memory_fault", f"{A}faults: GPU memory access fault"),
        *(
            pytest.param(*case, marks=pytest.mark.extended)
            for case in (
                (["tests/test_a.py", "-k", "nothing"], "environment", "ran no test"),
                (["tests/test_a.py", "--collect-only"], "environment", "ran no test"),
                (["tests/test_a.py", "--no-such-option"], "environment", "unrecognized arguments"),
                ([f"{A}passes", f"{A}stops_pytest"], "environment", "did not finish"),
                ([f"{A}needs_a_package"], "environment", "'packages'"),
                (["tests/test_newer_api.py"], "python_exception", "not_there_yet"),
                (["tests/test_broken.py"], "python_exception", "tests/test_broken.py: NameError"),
            )
        ),
    ],
)
def test_only_a_test_that_passed_is_a_pass(run, arguments, kind, words):
    failure = run(*arguments)[0]
    assert failure.kind == kind and words in failure.title, failure


@pytest.mark.extended
def test_a_test_that_hangs_is_named(run):
    failure = run(f"{A}hangs", timeouts={"step": 8})[0]
    assert failure.kind == "stall" and failure.title.startswith(f"{A}hangs: pytest ran out of time")


def test_a_cancelled_step_keeps_its_outcomes(run):
    outcomes = run(f"{A}passes", f"{A}fails[17]", f"{A}hangs", f"{A}skips", cancel=True)[2]
    assert list(outcomes.values()) == ["passed", "failed", "unfinished", "not_run"]


def test_a_file_that_cannot_be_collected_does_not_stop_the_others(run):
    assert list(run("tests/test_broken.py", "tests/test_a.py", "-k", "passes")[2].values()) == [
        "not_collected",
        "passed",
    ]


@pytest.mark.parametrize("variable", ["PYTHONOPTIMIZE=1", "PYTEST_ADDOPTS=-k passes"])
def test_an_exported_variable_turns_no_check_off(run, monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    assert run(f"{A}passes", f"{A}fails[17]", "--assert=plain")[1].failed == 1


def test_a_patch_brings_its_tests(run, tmp_path):
    (tmp_path / "fix.patch").write_text(
        "--- /dev/null\n+++ b/vllm/new.py\n@@ -0,0 +1 @@\n+new = 1\n"
        "--- /dev/null\n+++ b/tests/test_new.py\n@@ -0,0 +1 @@\n+def test_new(): pass\n"
    )
    failure, _, outcomes = run("tests/test_new.py", f"{A}skips", patches=[str(tmp_path / "fix.patch")])
    assert failure is None and outcomes["tests/test_new.py::test_new"] == "passed"


def test_the_sources_are_the_builds_or_those_that_are_named(tmp_path):
    first = commit(repo := tmp_path / "vllm", FILES)
    (repo / "tests/test_a.py").write_text("edited")
    build = Build(str(repo), "x", Path(sys.executable), repo / "vllm", version="0.35.1.dev3+gabc1234")
    for name, other, text in (("own", None, "edited"), ("held", f"{repo}@{first}", TESTS)):
        copy_sources(other, build, Cache(), tmp_path / name)
        assert (tmp_path / name / "tests/test_a.py").read_text() == text
        assert not (tmp_path / name / "vllm").exists()
    with pytest.raises(UntestableError, match="tests_from"):
        copy_sources("image:nightly", build, Cache(), tmp_path / "unknown")


@pytest.mark.parametrize(
    ("step", "words"), [("[]", "at least 1"), ("{args: a, packages: [-e]}", "no package")]
)
def test_a_wrong_step_is_refused(step, words):
    with pytest.raises(InputError, match=words):
        parse_scenario(f"{{name: a, steps: [{{pytest: {step}}}]}}")


def test_a_kind_of_step_cannot_leave_out_its_export():
    class Forgetful(Action):
        async def run(self, context): ...
        def without_values(self, name): ...

    with pytest.raises(TypeError, match="export"):
        Forgetful()


def test_a_test_of_another_build_that_does_not_fit_is_untestable(run, tmp_path):
    commit(tmp_path, FILES)
    failure = run("tests/test_newer_api.py", tests_from=str(tmp_path))[0]
    assert failure.kind == "environment" and "do not fit" in failure.title
