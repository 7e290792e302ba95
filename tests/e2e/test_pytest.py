"""The pytest step through real Ray: over a made repository, and on vLLM's own tests."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.command import remove_exports_folder, users_env, vrepro
from tests.support.repositories import commit

pytestmark = pytest.mark.slow

SOUND = {"vllm/__init__.py": "def count(tokens):\n    return (tokens + 15) // 16\n"}
BUG = {"vllm/__init__.py": "def count(tokens):\n    return tokens // 16\n"}
TEST = {
    "tests/test_blocks.py": "from vllm import count\n\ndef test_last_block():\n    assert count(17) == 2\n"
}
SCENARIO = {"name": "blocks", "steps": [{"pytest": ["tests/test_blocks.py"]}]}


@pytest.fixture
def bisect(tmp_path, ray_address):
    def bisect(changes, *more):
        commits = [commit(tmp_path / "vllm", files) for files in changes]
        (tmp_path / "blocks.yaml").write_text(json.dumps(SCENARIO))
        ends = ["--good", commits[0], "--bad", commits[-1], "--repo", "vllm", "--address", ray_address]
        done = vrepro("bisect", "blocks.yaml", *ends, "--json", *more, cwd=tmp_path)
        return commits, json.loads(done.stdout)

    return bisect


def test_a_bisect_holds_a_new_test_while_the_code_moves(bisect):
    commits, answer = bisect([SOUND, BUG, TEST], "--hold-tests", "--max-runs=3")
    assert (answer["outcome"], answer["culprit"]) == ("found", commits[1])
    assert answer["symptom"].startswith(
        "tests/test_blocks.py::test_last_block: AssertionError: assert 1 == 2"
    )


def test_a_listed_test_hides_neither_a_broken_one_nor_a_skipped_one(tmp_path, ray_address):
    tests = """import pytest, vllm
def test_old(): assert False
def test_count(): assert vllm.count(17) == 2
@pytest.mark.skipif(hasattr(vllm, "SKIP"), reason="no")
def test_more(): pass
"""
    commit(tmp_path / "vllm", SOUND | {"tests/test_blocks.py": tests})
    commit(tmp_path / "vllm", {name: f"{text}SKIP = 1\n" for name, text in BUG.items()})
    (tmp_path / "blocks.yaml").write_text(json.dumps(SCENARIO))
    (tmp_path / "known-bugs.yaml").write_text("bugs: [{title: test_old}]")
    words = ["blocks.yaml", "--build=vllm@HEAD", "--against=vllm@HEAD~1", "--retries=0", "--json"]
    done = vrepro("sweep", *words, "--address", ray_address, cwd=tmp_path)
    gate = json.loads(done.stdout)
    found = [
        [re.search(r"::(\w+)", one["title"])[1] for one in gate[key]]
        for key in ("changes", "known", "untestable")
    ]
    assert (done.returncode, found) == (1, [["test_count"], ["test_old"], ["test_more"]])


@pytest.mark.extended
def test_a_bisect_finds_the_commit_that_breaks_a_test(bisect):
    commits, answer = bisect([SOUND | TEST, {"vllm/a.py": ""}, BUG, {"vllm/b.py": ""}])
    assert (answer["culprit"], answer["confirmation"]) == (commits[2], "confirmed")


@pytest.mark.extended
def test_a_commit_that_changes_only_a_test_can_be_the_culprit(bisect):
    wrong = {name: text.replace("== 2", "== 3") for name, text in TEST.items()}
    commits, answer = bisect([SOUND | TEST, wrong, {"vllm/a.py": ""}])
    assert answer["culprit"] == commits[1]


@pytest.mark.extended
def test_an_exported_run_fails_as_the_run_did(run, tmp_path):
    commit(tmp_path / "vllm", BUG | TEST)
    done = run(SCENARIO, "--build", tmp_path / "vllm")
    (tmp_path / "repro.sh").write_text(vrepro("export", done.folder).stdout)
    for variables, exit_code in (({}, 125), ({"TESTS": str(tmp_path / "vllm")}, 1)):
        env = users_env(PYTHON=sys.executable, **variables)
        replayed = subprocess.run(["bash", tmp_path / "repro.sh"], capture_output=True, text=True, env=env)
        remove_exports_folder(replayed.stdout)
        assert replayed.returncode == exit_code, replayed.stdout + replayed.stderr
    assert "assert 1 == 2" in replayed.stdout


@pytest.mark.extended
def test_one_of_vllms_own_rocm_test_files_passes_on_a_described_gpu(run):
    steps = [{"pytest": ["tests/v1/attention/test_rocm_aiter_fa_kv_view_cache.py"]}]
    done = run({"name": "rocm-tests", "build": "0.36.0", "describe": "MI355X", "steps": steps})
    assert done.failure is None
    outcomes = [test["outcome"] for test in done.records("tests.jsonl")]
    assert outcomes.count("passed") == done.result["steps"][0]["metrics"]["passed"] > 0


def test_vllms_kernel_tests_run_on_stand_ins_and_say_so(run):
    steps = [{"pytest": ["tests/kernels/moe/test_rocm_aiter_num_expert_group.py"]}]
    done = run({"name": "kernel-tests", "describe": "MI355X", "steps": steps})
    assert done.failure is None
    on_stand_ins = [test for test in done.records("tests.jsonl") if test["stand_ins"]]
    assert len(on_stand_ins) == done.result["steps"][0]["metrics"]["on_stand_ins"] > 0
    assert all("not the real kernels" in test["message"] for test in on_stand_ins)
