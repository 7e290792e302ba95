"""Bisects through real Ray, over tiny repositories whose code really has the bugs."""

import json
import signal
import subprocess

import pytest

from tests.support.command import ROOT, VREPRO, users_env, vrepro, wait_until
from tests.support.repositories import commit

pytestmark = pytest.mark.slow

PROBE = """\
from vllm import blocks, loader, scale
assert blocks.count(17) * scale.FACTOR >= 2, "the last block is lost"
"""
SOUND = {
    "vllm/__init__.py": "",
    "vllm/loader.py": "ready = True\n",
    "vllm/scale.py": "FACTOR = 1\n",
    "vllm/blocks.py": "def count(tokens):\n    return (tokens + 15) // 16\n",
}
BUG = {"vllm/blocks.py": "def count(tokens):\n    return tokens // 16\n"}
HARMLESS = {"vllm/other.py": "unused = 1\n"}


@pytest.fixture
def history(tmp_path):
    """Commits each set of files in turn, after a sound first commit; returns all hashes."""
    return lambda *changes: [
        commit(tmp_path / "vllm", files, f"Change things (#{100 + number})")
        for number, files in enumerate([SOUND, *changes])
    ]


@pytest.fixture
def arguments(tmp_path, ray_address):
    (tmp_path / "probe.py").write_text(PROBE)
    (tmp_path / "toy.yaml").write_text("{name: toy, steps: [{script: probe.py}]}")
    places = ["--repo", tmp_path / "vllm", "--results", tmp_path / "results", "--address", ray_address]
    return lambda good, bad, *more: [
        str(word)
        for word in ("bisect", tmp_path / "toy.yaml", "--good", good, "--bad", bad, "--json", *places, *more)
    ]


@pytest.fixture
def bisect(arguments):
    def bisect(*words):
        done = vrepro(*arguments(*words))
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, json.loads(done.stdout)

    return bisect


def test_an_unrelated_crash_is_stepped_around_by_two_nodes(history, bisect):
    crash, mended = {"vllm/loader.py": "ready = Tru\n"}, {"vllm/loader.py": "ready = True\n"}
    commits = history(crash, mended, {"docs/a.md": "words"}, BUG, HARMLESS)
    code, answer = bisect(commits[0], commits[-1], "--parallel", "2")
    assert (code, answer["outcome"], answer["culprit"]) == (0, "found", commits[4])
    assert answer["confidence"] >= 0.99 and answer["confirmation"] == "confirmed"
    assert answer["commits"][0]["pull_request"] == 104 and answer["commits"][0]["files"] == ["vllm/blocks.py"]
    # The search leaves the commit of docs out, and then runs it as the culprit's real parent.
    assert {run["stage"] for run in answer["runs"] if run["build"] == commits[3]} == {"parent"}


def test_a_crash_that_hides_the_culprit_is_never_blamed(history, bisect):
    commits = history({"vllm/loader.py": "ready = Tru\n"}, BUG | {"vllm/loader.py": "ready = True\n"})
    code, answer = bisect(commits[0], commits[-1])
    assert (code, answer["outcome"], answer["candidates"]) == (125, "range", commits[1:])
    assert [run["sign"] for run in answer["runs"] if "NameError" in (run["title"] or "")] == ["skip"]


@pytest.mark.extended
def test_unbuildable_commits_give_a_range_and_a_patch_narrows_it(history, bisect, tmp_path):
    needs_library = (
        "import sys\nLIBRARY = 'libmissing.so'\nif not LIBRARY.endswith('.6'):\n    sys.exit(125)\n"
    )
    commits = history({"vllm/__init__.py": needs_library}, BUG, {"vllm/__init__.py": ""})
    code, answer = bisect(commits[0], commits[-1])
    assert (code, answer["outcome"], answer["culprit"]) == (125, "range", None)
    assert answer["candidates"] == commits[1:]
    (tmp_path / "fix.patch").write_text(
        "--- a/vllm/__init__.py\n+++ b/vllm/__init__.py\n@@ -1,3 +1,3 @@\n import sys\n"
        "-LIBRARY = 'libmissing.so'\n+LIBRARY = 'libc.so.6'\n if not LIBRARY.endswith('.6'):\n"
    )
    code, answer = bisect(commits[0], commits[-1], "--patch", tmp_path / "fix.patch")
    assert (code, answer["culprit"]) == (0, commits[2])


@pytest.mark.extended
def test_of_two_culprits_the_first_is_named_and_the_revert_tells_of_the_second(history, bisect):
    commits = history(BUG, {"vllm/scale.py": "FACTOR = 0.5\n"})
    code, answer = bisect(commits[0], commits[-1])
    assert (code, answer["culprit"], answer["confirmation"]) == (0, commits[1], "refuted")


@pytest.mark.extended
def test_swapped_ends(history, bisect, tmp_path):
    _, broken, fixed = history(BUG, SOUND)
    code, answer = bisect(fixed, broken)
    assert code == 2 and "--find fix" in answer["error"] and not (tmp_path / "results").exists()
    code, answer = bisect(broken, fixed)
    assert (code, answer["outcome"]) == (1, "bad_at_good") and "--find fix" in answer["reason"]
    code, answer = bisect(fixed, broken, "--find", "fix")
    assert (code, answer["culprit"], answer["confirmation"]) == (0, fixed, "confirmed")
    assert [run["stage"] for run in answer["runs"] if not run["reused"]] == ["revert"]


def test_a_failure_that_never_shows(history, bisect):
    commits = history(HARMLESS, {"vllm/other.py": ""})
    code, answer = bisect(commits[0], commits[-1], "--min-rate", "0.9")
    assert (code, answer["outcome"], answer["culprit"]) == (1, "not_reproduced", None)
    assert {run["build"] for run in answer["runs"]} == {commits[0], commits[-1]}


def test_an_aiter_bump_is_followed_into_aiter(history, bisect, tmp_path):
    revisions = [
        commit(tmp_path / "aiter", files)
        for files in (
            {"aiter/__init__.py": SOUND["vllm/blocks.py"]},
            {"aiter/__init__.py": BUG["vllm/blocks.py"]},
            {"aiter/other.py": "unused = 1\n"},
        )
    ]
    old, new = (
        {"docker/Dockerfile.rocm_base": f'ARG AITER_BRANCH="{revisions[at][:8]}"\n'} for at in (0, -1)
    )
    _, good, bump = history(old | {"vllm/blocks.py": "from aiter import count\n"}, new)
    code, answer = bisect(good, bump)
    assert code == 2 and "--aiter-repo" in answer["error"]
    code, answer = bisect(good, bump, "--aiter-repo", tmp_path / "aiter")
    assert (code, answer["culprit"], answer["confirmation"]) == (0, bump, "confirmed")
    assert (answer["aiter"]["outcome"], answer["aiter"]["culprit"]) == ("found", revisions[1])


def test_a_killed_search_goes_on_and_repeats_no_finished_run(history, arguments, bisect, tmp_path):
    commits = history(BUG, HARMLESS)

    def journalled():
        lines = "".join(path.read_text() for path in tmp_path.glob("results/searches/*/journal.jsonl"))
        return [json.loads(line)["run"] for line in lines.split("\n")[1:-1] if '"run"' in line]

    command = [*VREPRO, *arguments(commits[0], commits[-1])]
    with subprocess.Popen(command, env=users_env(), stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: len(journalled()) >= 2 or process.poll() is not None, 600)
        process.send_signal(signal.SIGKILL)
    before = journalled()
    code, answer = bisect(commits[0], commits[-1])
    assert process.returncode == -signal.SIGKILL and (code, answer["culprit"]) == (0, commits[1])
    assert [run["id"] for run in answer["runs"]][: len(before)] == before
    assert len(list(tmp_path.glob("results/*/result.json"))) == len(answer["runs"])
    assert [run["build"] for run in answer["runs"]].count(commits[-1]) == 1


def test_variables_vary_along_the_range(history, bisect, tmp_path):
    reads = "import os\nready = os.environ[{!r}]\nassert {!r} not in os.environ\n".format
    _, good, renamed = history(
        {"vllm/loader.py": reads("OLD", "NEW")}, BUG | {"vllm/loader.py": reads("NEW", "OLD")}
    )
    rule = f"by_version=[{{when: before {renamed}, without: NEW, env: {{OLD: 1}}}}]"
    code, answer = bisect(good, renamed, "--set", "env.NEW=1", "--set", rule, "--max-runs", "2")
    assert (code, answer["culprit"], answer["confirmation"]) == (0, renamed, "not_run")


@pytest.mark.extended
def test_make_bisect_names_the_release_that_broke_block_size_validation(tmp_path, ray_address):
    values = {"SCENARIO": "block-size-validation", "GOOD": "0.17.1", "BAD": "0.18.1"}
    values |= {"PROFILE": "mini", "ADDRESS": ray_address, "RESULTS": tmp_path, "ARGS": "--json"}
    command = ["make", "--silent", "--old-file=install", "bisect", *(f"{k}={v}" for k, v in values.items())]
    done = subprocess.run(command, cwd=ROOT, env=users_env(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout)
    assert (answer["culprit"], answer["backend"]) == ("0.18.0", "upstream")
    assert list(answer["other_backends"]) == ["bundled"]
