"""Tokens, a start that fails, and a Ray that ends together with us."""

import sys
import threading

import pytest

from tests.support.command import vrepro
from vrepro.cluster import embedded
from vrepro.cluster.api import RayError, users_token
from vrepro.cluster.cluster import Cluster
from vrepro.process.ports import free_ports
from vrepro.runs import Plan, Runner
from vrepro.scenario import parse_scenario

pytestmark = pytest.mark.slow

PLAN = Plan(parse_scenario("{name: s, steps: [{idle: 0}]}").resolve(), "full")


@pytest.fixture
def nobodys_address():
    return f"http://127.0.0.1:{free_ports(1)[0]}"


@pytest.mark.parametrize("variables", [{"RAY_AUTH_TOKEN": "sésame"}, {"RAY_AUTH_TOKEN_PATH": "."}])
def test_an_unusable_token_is_bad_input(variables, nobodys_address, tmp_path):
    done = vrepro("jobs", "--address", nobodys_address, cwd=tmp_path, **{"RAY_AUTH_TOKEN": ""} | variables)
    assert done.returncode == 2 and next(iter(variables)) in done.stderr
    assert "Traceback" not in done.stderr and "same" not in done.stderr


def test_a_token_file_reads_however_it_was_saved(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("abc123\r\n", encoding="utf-16")
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    assert users_token() == "abc123"


def test_a_run_that_is_stopped_together_with_its_ray_is_cancelled(nobodys_address, tmp_path):
    runner, cancel = Runner(Cluster(nobodys_address), tmp_path), threading.Event()
    assert runner.run(PLAN).failure.origin == "cluster"
    survey = runner.cluster.survey
    runner.cluster.queue._survey = lambda: cancel.set() or survey()  # The signal comes during the call.
    failure = runner.run(PLAN, cancel=cancel).failure
    assert failure.origin == "cancelled" and "cannot reach" not in failure.title


def test_a_slow_start_can_be_cancelled(monkeypatch, tmp_path):
    monkeypatch.setattr(embedded, "_start_command", lambda *_: ["sleep", "600"])
    (cancel := threading.Event()).set()
    with Cluster() as cluster:
        assert Runner(cluster, tmp_path).run(PLAN, cancel=cancel).failure.origin == "cancelled"


def test_a_ray_that_never_starts_is_given_up_with_its_output(monkeypatch):
    monkeypatch.setattr(
        embedded, "_start_command", lambda *_: ["sh", "-c", "echo no room; sleep 0.2; exit 1"]
    )
    with Cluster() as cluster, pytest.raises(RayError, match="no room"):
        cluster.connect()


def test_a_start_that_times_out_is_tried_again(monkeypatch):
    real, first = embedded._start_command, [[sys.executable, "-c", "exit('timed out during startup')"]]
    monkeypatch.setattr(embedded, "_start_command", lambda *given: first.pop() if first else real(*given))
    with Cluster() as cluster:
        assert len(cluster.survey()) == 1 and not first
