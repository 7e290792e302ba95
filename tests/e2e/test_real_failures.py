"""Real vLLM servers going down. An exception in the first forward is `glm-boot` on 0.30.0, tested beside it.

`pytest -s` shows how long each verdict took.
"""

import signal
import socket
import time
from pathlib import Path

import psutil
import pytest

from tests.support.command import still_alive
from vrepro.scenario import load_scenario

pytestmark = pytest.mark.slow
extended = pytest.mark.extended


def scenario(profile=None, **flags):
    if profile:
        long = {"name": "long", "requests": {"output_tokens": 4000}}
        keys = load_scenario("glm-boot").resolve(profile, ["flags.enable-logging-iteration-details=true"])
        return keys.to_document() | {"steps": [long]}
    return {
        "name": "goes-down",
        "model": "mini/glm-dsa",
        "describe": "MI355X",
        "flags": {"max-model-len": 4096, "max-num-batched-tokens": 256, "max-num-seqs": 4}
        | {"enable-logging-iteration-details": True, **flags},
        "steps": [{"name": "long", "requests": {"output_tokens": 4000}}],
    }


def signal_mid_request(start, title, number, **flags):
    started = start(scenario(**flags), embedded=True)
    started.wait_for("Iteration(1)")
    processes = psutil.Process(started.process.pid).children(recursive=True)
    [victim] = [
        process for process in still_alive(processes) if process.cmdline()[0].startswith(f"VLLM::{title}")
    ]
    victim.send_signal(number)
    signalled = time.monotonic()
    done = started.finish()
    print(f"{title}, {number.name}: {time.monotonic() - signalled:.1f} s to exit: {done.failure['title']}")
    assert (done.exit_code, done.failure["step"]) == (1, "long")
    assert not still_alive(processes)
    assert done.records("in_flight.jsonl")[0]["body"]["max_tokens"] == 4000
    return done


def test_a_killed_engine(start):
    assert signal_mid_request(start, "EngineCore", signal.SIGKILL).failure["kind"] == "native_crash"


@extended
def test_a_killed_worker_is_named_by_its_rank(start):
    failure = signal_mid_request(start, "Worker_TP1", signal.SIGKILL, **{"tensor-parallel-size": 2}).failure
    assert (failure["kind"], failure["ranks"]) == ("native_crash", [1])


@extended
def test_one_of_eight_ranks_is_named_and_leaves_no_shared_memory(start):
    before = set(Path("/dev/shm").iterdir())
    failure = signal_mid_request(start, "Worker_TP5", signal.SIGKILL, profile="mini-tp8").failure
    assert (failure["kind"], failure["ranks"]) == ("native_crash", [5])
    assert set(Path("/dev/shm").iterdir()) <= before


@extended
def test_a_segfault(start):
    failure = signal_mid_request(start, "EngineCore", signal.SIGSEGV).failure
    assert failure["kind"] == "native_crash"
    assert "seg" in failure["title"].lower()


@pytest.mark.extended
def test_a_stopped_worker(start):
    done = signal_mid_request(start, "Worker", signal.SIGSTOP, **{"distributed-executor-backend": "mp"})
    assert done.failure["kind"] == "stall"
    assert "=== Worker" in (done.folder / "stacks.txt").read_text()


@extended
def test_a_taken_port(run):
    with socket.create_server(("127.0.0.1", 0)) as other:
        done = run(scenario(port=other.getsockname()[1]))
    assert (done.exit_code, done.failure["kind"]) == (125, "environment")


@extended
def test_a_bad_flag(run):
    done = run(scenario(**{"no-such-flag": 1}))
    assert (done.exit_code, done.failure["kind"]) == (1, "invalid_config")
    assert "no-such-flag" in done.failure["title"]
