"""The stores that earlier releases wrote must open whole, and go on.

Each is that release's own output for `old_store/scenarios`, with the machine's paths replaced.
`store` is cc12bb7's: three sweeps, a bisect that ran out of budget, and a run whose cluster was down.
`store-4b558e0` has three nights of a branch, on the second of which `asserted` broke, and a gate.
`triage-4b558e0.json` is that release's answer to a report, with a stand-in for the runner.
Never write them anew.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.command import vrepro
from tests.support.repositories import STAND_IN_SERVER, commit
from vrepro.nights.known import KnownBug, KnownBugs
from vrepro.nights.summary import read_sweep
from vrepro.process.tools import git
from vrepro.report.documents import Documents
from vrepro.scenario import load_scenario
from vrepro.scenario.identity import content_of
from vrepro.search.triage.result import Triage
from vrepro.store.folders import read_document, read_result, read_scenario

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
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.mark.parametrize(
    "folder",
    sorted(path.parent for path in OLD.glob("store*/*/result.json")),
    ids=lambda folder: folder.name[16:],
)
def test_a_result_keeps_every_field_and_its_content_digest(folder):
    result = read_result(folder)
    assert is_within(json.loads((folder / "result.json").read_text()), result.model_dump(mode="json"))
    source = load_scenario(str(OLD / "scenarios" / f"{result.scenario}.yaml")).resolve()
    assert content_of(source) == content_of(read_scenario(folder)) == result.content


def test_a_triage_keeps_every_field():
    path = OLD / "triage-4b558e0.json"
    assert is_within(json.loads(path.read_text()), read_document(path, Triage, "").model_dump(mode="json"))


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
def test_an_old_nights_failure_is_standing(command):
    night = json.loads(command("sweep", "probed", "--build", "0.35.0", "--json").stdout)
    assert (night["outcome"], night["changes"], len(night["standing"])) == ("worse", [], 1)


def test_old_sweeps_get_their_verdicts_and_builds():
    cells = [cell for night in Documents(OLD / "store").nights for cell in night.cells]
    assert [(cell.verdict, cell.asked) for cell in cells] == [
        ("pass", "./standin"),
        ("fail", "0.35.0"),
        ("pass", "./standin"),
    ]


def test_the_second_releases_store_keeps_its_baselines_and_labels(tmp_path):
    shutil.copytree(OLD, tmp_path, dirs_exist_ok=True)
    store = tmp_path / "store-4b558e0"
    for path in store.rglob("*.json"):
        path.write_text(path.read_text().replace("/home/user", str(tmp_path)))

    def command(*words):
        return json.loads(vrepro(*words, "--json", "--results", store, cwd=tmp_path).stdout)

    for path in store.glob("searches/*/sweep.json"):
        assert is_within(json.loads(path.read_text()), read_sweep(path).model_dump(mode="json"))
    accepted = [path.parent.name for path in sorted(store.glob("*/accepted.json"))]
    assert [entry["id"] for entry in command("baseline")] == accepted and len(command("history")) == 6
    assert command("report")["skipped"] == []
    smaller = {name: text.replace("12.50 GiB", "10.00 GiB") for name, text in STAND_IN_SERVER.items()}
    commit(tmp_path / "vllm", smaller | {"vllm/__init__.py": "BROKEN = True"})
    git(tmp_path / "vllm", "branch", "-M", "main")
    night = command("sweep", "served", "asserted", "--build", "vllm@main", "--retries=0")
    [change] = (change for change in night["changes"] if change["metric"] == "kv_cache_gib")
    assert (change["change"], change["since"]) == ("regressed", accepted[0])
    [standing] = night["standing"]
    assert standing["first_seen"].startswith("2027-01-02T12:46:17")
    # The signature is that of a known-bugs.yaml which was written for that release.
    listed = KnownBugs([KnownBug(signature="b44d855f798d")])
    assert listed.allows_as_baseline(read_result(store / standing["run"]))


@pytest.mark.extended
def test_a_bisect_counts_no_run_that_another_vrepro_made(command):
    answer = json.loads(command("bisect", "probed", "--good", "0.30.0", "--bad", "0.35.0", "--json").stdout)
    assert answer["culprit"] == "0.33.0"
    assert not {run["id"] for run in answer["runs"]} & {folder.name for folder in RUNS}
