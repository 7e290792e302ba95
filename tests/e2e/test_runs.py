"""Whole runs through real Ray, against the stand-in server or a script."""

import json
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.command import still_alive, vrepro, wait_until
from tests.support.repositories import commit

pytestmark = pytest.mark.slow


def misbehaving(stand_in, how, **keys):
    return stand_in | {"flags": {"misbehave": how}} | keys


def worker_of(log):
    return int(re.search(r"worker pid: (\d+)", log)[1])


def test_a_pass_brings_back_everything_but_the_secrets(run, stand_in, tmp_path):
    (tmp_path / "probe.py").write_text("import helper, os; helper.check(os.environ['VREPRO_SERVER_URL'])")
    (tmp_path / "helper.py").write_text("def check(url): print('saw', url)")
    steps = [
        {"requests": {"count": 5, "concurrency": 2, "prompt_tokens": 7}},
        {"idle": "10ms"},
        {"script": "probe.py"},
    ]
    secrets = {"env": {"HF_TOKEN": "opensesame1", "KNOB": "on"}, "flags": {"api-key": "swordfish2"}}
    done = run(stand_in | secrets | {"steps": steps, "expect": {"kv_cache_gib": {"min": 12}}})
    assert (done.exit_code, done.failure) == (0, None)
    assert done.result == json.loads((done.folder / "result.json").read_text())
    assert done.result["ray_job_id"]
    assert done.result["metrics"]["kv_cache_tokens"] == 1_000_000
    assert done.result["env"]["KNOB"] == "on"
    assert [record["prompt_tokens"] for record in done.records("requests.jsonl")] == [7] * 5
    assert "saw http://127.0.0.1" in (done.folder / "step-script-3.log").read_text()
    assert "token: [redacted]" in (done.folder / "server.log").read_text()
    written = done.stderr + "".join(file.read_text() for file in done.folder.rglob("*") if file.is_file())
    assert not re.search("opensesame1|swordfish2", written)
    assert vrepro("check", done.folder / "scenario.yaml").returncode == 0


@pytest.mark.parametrize(
    ("how", "kind", "said"),
    [
        ("refuse", "invalid_config", "the prompt is too long"),
        ("error-chunk", "python_exception", "engine trouble"),
        ("short", "expectation", "output tokens"),
    ],
)
def test_a_bad_reply_fails_the_run(run, stand_in, how, kind, said):
    done = run(misbehaving(stand_in, how))
    assert (done.exit_code, done.failure["kind"], done.failure["step"]) == (1, kind, "requests-1")
    assert said in done.failure["title"]


def test_a_server_that_exits_0_fails_and_leaves_no_worker(run, stand_in):
    done = run(misbehaving(stand_in, "exit-0"))
    assert (done.exit_code, done.failure["kind"]) == (1, "native_crash")
    assert not psutil.pid_exists(worker_of((done.folder / "server.log").read_text()))
    assert len(done.records("in_flight.jsonl")[0]["body"]["prompt"]) == 32


def test_the_answers_so_far_outlive_the_server(run, stand_in, tmp_path):
    questions = [{"question": "Seven?" + " " * number, "answer": "#### 7"} for number in range(8)]
    (tmp_path / "test.jsonl").write_text("".join(json.dumps(question) + "\n" for question in questions))
    step = {"task": "gsm8k", "fewshot": 0, "concurrency": 1, "data": str(tmp_path)}
    done = run(misbehaving(stand_in, "dies-on-the-fourth", steps=[{"eval": step}]))
    assert (done.exit_code, done.failure["kind"]) == (1, "native_crash")
    assert [record["counts_as_correct"] for record in done.records("questions.jsonl")] == [True] * 3
    assert done.result["metrics"]["accuracy_label"].endswith("(only 3 questions)")


def test_memory_faults_are_counted_by_rank(run, stand_in):
    done = run(misbehaving(stand_in, "fault"))
    assert (done.failure["kind"], done.failure["ranks"]) == ("gpu_memory_fault", [0, 1])
    assert done.result["metrics"]["memory_faults_by_rank"] == {"0": 1, "1": 1}


def test_a_stall_is_titled_by_where_it_waits(run, stand_in):
    done = run(misbehaving(stand_in, "stuck-boot", timeouts={"stall": 3}))
    assert (done.failure["kind"], done.failure["step"]) == ("stall", "boot")
    stacks = (done.folder / "stacks.txt").read_text()
    if "no stack" in stacks:
        pytest.skip(f"py-spy may not read processes here: {stacks}")
    assert "wait_for_the_other_ranks" in done.failure["title"]


def test_a_slow_build_is_no_stall(run, stand_in, tmp_path):
    (tmp_path / "clang-20").symlink_to(Path(sys.executable).resolve())
    flags = {"misbehave": "slow-build", "compiler": str(tmp_path / "clang-20")}
    done = run(stand_in | {"flags": flags, "timeouts": {"stall": 3}})
    assert done.failure is None
    assert done.result["metrics"]["boot_seconds"] > 5


@pytest.mark.parametrize(
    ("code", "exit_code", "kind", "said"),
    [
        ("print('needs a newer API'); raise SystemExit(125)", 125, "environment", "needs a newer API"),
        ("object().missing", 1, "python_exception", "missing"),
        ("import ctypes; ctypes.string_at(0)", 1, "native_crash", ""),
        ("import os\nwhile True: os.dup(0)", 1, "python_exception", "Out of file descriptors"),
        ("import ctypes; ctypes.CDLL('libabsent.so.1')", 125, "environment", "lacks the library libabsent"),
        ("import aiter", 1, "python_exception", "aiter"),  # no stand-in without `describe`
    ],
)
def test_a_scripts_exit_code_decides(run, stand_in, tmp_path, code, exit_code, kind, said):
    (tmp_path / "probe.py").write_text(code)
    done = run({"name": "probe", "build": stand_in["build"], "steps": [{"script": "probe.py"}, {"idle": 0}]})
    assert (done.exit_code, done.failure["kind"]) == (exit_code, kind)
    assert said in done.failure["title"]
    assert done.result["steps"][1]["verdict"] == "skipped"


def test_the_installed_vllm_is_the_default_and_takes_patches(run, tmp_path):
    (tmp_path / "site/vllm").mkdir(parents=True)
    (tmp_path / "site/vllm/__init__.py").write_text("value = 1\n")
    (tmp_path / "fix.patch").write_text(
        "--- a/vllm/__init__.py\n+++ b/vllm/__init__.py\n@@ -1 +1 @@\n-value = 1\n+value = 2\n"
    )
    (tmp_path / "probe.py").write_text("import vllm; assert vllm.value == 2")
    scenario = {"name": "probe", "steps": [{"script": "probe.py"}]}
    done = run(scenario, "--patch", tmp_path / "fix.patch", embedded=True, PYTHONPATH=str(tmp_path / "site"))
    assert (done.failure, done.result["build"]["spec"]) == (None, "current")
    assert (tmp_path / "site/vllm/__init__.py").read_text() == "value = 1\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_embedded_run_leaves_no_process_when_the_command_is_ended(start, stand_in, number):
    started = start(misbehaving(stand_in, "hang"), embedded=True)
    started.wait_for("holding a request")
    processes = psutil.Process(started.process.pid).children(recursive=True)
    assert worker_of(started.log()) in {process.pid for process in processes}
    listening = {
        link.laddr.ip
        for process in processes
        for link in process.net_connections("tcp")
        if link.status == "LISTEN"
    }
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    ray_folder = Path(processes[0].cwd())
    started.process.send_signal(number)
    assert started.process.wait(60) == (130 if number == signal.SIGINT else -9)
    wait_until(lambda: not still_alive(processes), 30)
    assert not ray_folder.exists()
    if number == signal.SIGINT:
        [result] = started.store.glob("*/result.json")
        assert json.loads(result.read_text())["failure"]["title"] == "interrupted"


def test_a_cluster_without_the_gpus_or_the_token_says_so(run):
    assert "the cluster's live nodes have: no GPU" in run("glm-boot").failure["title"]
    assert "RAY_AUTH_TOKEN" in run("glm-boot", RAY_AUTH_TOKEN="wrong").failure["title"]


def test_an_unknown_release_is_untestable(run, stand_in):
    done = run(stand_in, "--build", "0.99.0")
    assert (done.exit_code, done.failure["step"]) == (125, "build")
    assert "no release 0.99.0" in done.failure["title"]


def test_compare_prints_the_table(ray_address, tmp_path):
    repo = tmp_path / "repo"
    before = commit(repo, {"vllm/__init__.py": "raise ValueError('a | b <script>')"})
    after = commit(repo, {"vllm/__init__.py": ""})
    (tmp_path / "probe.py").write_text("import vllm")
    (tmp_path / "s.yaml").write_text("{name: s, steps: [{script: probe.py}]}")
    sides = ("--before", f"repo@{before}", "--after", f"repo@{after}")
    done = vrepro("compare", "s.yaml", *sides, "--address", ray_address, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "| verdict | fail | pass |" in done.stdout
    assert r"a \| b &lt;script&gt;" in done.stdout
    assert f"--build repo@{after}" in done.stdout
