"""The word problems that the miniature DeepSeek-V3 is trained and scored on."""

import json
import re
import runpy
import subprocess
import sys
from itertools import islice
from operator import add, mul, sub
from pathlib import Path

import pytest

SCENARIOS = Path(__file__).parents[2] / "scenarios"
GENERATE = SCENARIOS / "word_problems" / "generate.py"
STEP = re.compile(r"<<(\d+)([-+*])(\d+)=(\d+)>>(\d+)")


def generate(dest):
    # -S hides every installed package: a node may have none.
    return subprocess.run([sys.executable, "-S", GENERATE, dest], capture_output=True, text=True)


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    dest = tmp_path_factory.mktemp("problems")
    assert generate(dest).returncode == 0
    return dest


def test_every_run_writes_the_same_files(folder, tmp_path):
    generate(tmp_path)
    for name in ("train.jsonl", "test.jsonl"):
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()


def test_each_answer_works_out_its_question(folder):
    for row in rows(folder / "train.jsonl") + rows(folder / "test.jsonl"):
        first, second = steps = STEP.findall(row["answer"])
        for left, operator, right, result, repeated in steps:
            assert {"+": add, "-": sub, "*": mul}[operator](int(left), int(right)) == int(result)
            assert repeated == result
        assert re.findall(r"\d+", row["question"]) == [first[0], first[2], second[2]]
        assert second[0] == first[3]
        assert row["answer"].endswith(f"\n#### {second[3]}")


def test_no_wording_of_a_test_problem_is_trained_on_or_shown(folder):
    asked = {tuple(STEP.findall(row["answer"])) for row in rows(folder / "test.jsonl")}
    assert len(asked) == 1319
    training = runpy.run_path(str(GENERATE))["problems"](1, held_out=False)
    seen = [problem.answer for problem in islice(training, 20_000)]
    seen += [row["answer"] for row in rows(folder / "train.jsonl")]
    assert asked.isdisjoint(tuple(STEP.findall(answer)) for answer in seen)


def test_guessing_one_number_scores_next_to_nothing(folder):
    results = [row["answer"].rpartition(" ")[2] for row in rows(folder / "test.jsonl")]
    assert max(map(results.count, set(results))) < 0.03 * len(results)


def test_a_destination_that_is_a_file_gets_a_plain_error(tmp_path):
    (tmp_path / "file").touch()
    done = generate(tmp_path / "file")
    assert done.returncode == 2
    assert "cannot write" in done.stderr


def test_the_committed_model_stays_under_five_megabytes():
    assert sum(path.stat().st_size for path in (SCENARIOS / "mini" / "deepseek").iterdir()) < 5_000_000
