"""A store that the first release wrote must open whole, and go on.

`old_store/store` is that release's own output for `old_store/scenarios`, with the machine's paths replaced:
three sweeps, a bisect that ran out of budget, and a run whose cluster was down. Never write it anew.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.command import vrepro
from tests.support.repositories import STAND_IN_SERVER, commit
from vrepro.scenario import load_scenario
from vrepro.scenario.identity import content_of
from vrepro.store.folders import read_result, read_scenario

pytestmark = pytest.mark.slow

OLD = Path(__file__).with_name("old_store")
RUNS = sorted(path.parent for path in OLD.glob("store/*/result.json"))
[BASELINE] = (path.parent.name for path in OLD.glob("store/*/accepted.json"))


@pytest.fixture
def command(tmp_path):
    shutil.copytree(OLD, tmp_path, dirs_exist_ok=True)
    return lambda *words: vrepro(*words, "--results", "store", cwd=tmp_path)


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    return old == new


@pytest.mark.parametrize("folder", RUNS, ids=lambda folder: folder.name[16:])
def test_a_result_keeps_every_field_and_its_content_digest(folder):
    result = read_result(folder)
    assert is_within(json.loads((folder / "result.json").read_text()), result.model_dump(mode="json"))
    source = load_scenario(str(OLD / "scenarios" / f"{result.scenario}.yaml")).resolve()
    assert content_of(source) == content_of(read_scenario(folder)) == result.content


def test_old_failures_get_their_origin_and_phase():
    failures = {result.scenario: result.failure for result in map(read_result, RUNS) if result.failure}
    assert {name: (one.origin, one.phase, one.step) for name, one in failures.items()} == {
        "every-kind": ("cluster", "cluster", "cluster"),
        "probed": ("build", "step", "boot"),
    }


def test_the_commands_over_a_store_skip_nothing(command, tmp_path):
    assert len(json.loads(command("history", "--json").stdout)) == len(RUNS) == 7
    assert [entry["id"] for entry in json.loads(command("baseline", "--json").stdout)] == [BASELINE]
    assert json.loads(command("report", "--json").stdout)["skipped"] == []
    assert len(list(tmp_path.glob("store/report/searches/*.html"))) == 4
    assert "-m lm_eval" in command("export", "every-kind").stdout


def test_the_next_sweep_finds_its_baseline(command, tmp_path):
    smaller = {name: text.replace("12.50 GiB", "10.00 GiB") for name, text in STAND_IN_SERVER.items()}
    commit(tmp_path / "vllm", smaller)
    night = json.loads(command("sweep", "served", "--build", "./vllm", "--retries=0", "--json").stdout)
    [change] = (change for change in night["changes"] if change["metric"] == "kv_cache_gib")
    assert (change["change"], change["since"], change["before"]) == ("regressed", BASELINE, 12.5)


@pytest.mark.extended
def test_an_old_nights_failure_is_known_by_its_signature(command):
    night = json.loads(command("sweep", "probed", "--build", "0.35.0", "--json").stdout)
    assert (night["outcome"], len(night["known"])) == ("no_worse", 1)


@pytest.mark.extended
def test_a_bisect_counts_no_run_that_another_vrepro_made(command):
    answer = json.loads(command("bisect", "probed", "--good", "0.30.0", "--bad", "0.35.0", "--json").stdout)
    assert answer["culprit"] == "0.33.0"
    assert not {run["id"] for run in answer["runs"]} & {folder.name for folder in RUNS}
