import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import ROOT, users_env, vrepro
from vrepro.cluster.cluster import Cluster, job_request
from vrepro.errors import InputError
from vrepro.gpus import Gpus, local_gpus
from vrepro.process.ports import free_ports
from vrepro.runs import plan_run
from vrepro.runs.comparison import plan_comparison
from vrepro.scenario import load_scenario, parse_scenario
from vrepro.store.folders import find_run, read_result

PROFILES = """
name: a
model: m
needs: {gpus: 8, accelerator: [MI350X, MI355X]}
profiles: {mini: {needs: {gpus: 0}, describe: MI355X}, mini-gpu: {needs: {gpus: 1, accelerator: []}}}
"""


def test_help_is_grouped_by_job_and_cuts_no_sentence():
    text = vrepro("--help").stdout
    jobs = ("Gate a change:\n  gate ", "Triage a report:\n  triage ", "nightly on a cluster:\n  sweep ")
    assert all(job in text for job in jobs) and "..." not in text.partition("Options:")[2]


def test_help_imports_nothing_heavy():
    code = "import sys, vrepro.cli; print(*{'pydantic', 'httpx', 'yaml', 'ray', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_bad_input_exits_2_before_anything_starts(tmp_path):
    (tmp_path / "s.yaml").write_text("name: a\nmodle: m\n")
    done = vrepro("run", "s.yaml", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (
        2,
        "vrepro: s.yaml:2: modle: unknown key; did you mean 'model'?\n",
    )
    assert not (tmp_path / "results").exists()


def test_list_and_check(tmp_path):
    names = [row["name"] for row in json.loads(vrepro("list", "--json", cwd=tmp_path).stdout)]
    assert {"glm-boot", "glm-prefill-16k", "deepseek-gsm8k"} <= set(names)
    assert "did you mean 'glm-boot'" in vrepro("check", "glm-bot", cwd=tmp_path).stderr


@pytest.mark.skipif(local_gpus().count >= 8, reason="this machine has the hardware")
def test_a_profile_without_its_hardware_is_refused_and_stored(tmp_path):
    done = vrepro("run", "glm-boot", "--profile", "full", cwd=tmp_path)
    assert done.returncode == 125
    assert "needs 8×MI350X or MI355X" in done.stdout
    folder = find_run("glm-boot", tmp_path / "results")
    assert (read_result(folder).profile, read_result(folder).ray_job_id) == ("full", None)
    assert "UNTESTABLE" in vrepro("show", cwd=tmp_path).stdout
    for text, said in [("{", "damaged"), ('{"format": 99}', "newer")]:
        (folder / "result.json").write_text(text)
        with pytest.raises(InputError, match=said):
            read_result(folder)


def test_a_cluster_that_is_down_is_untestable_and_never_a_miniature(tmp_path):
    done = vrepro(
        "run", "glm-boot", "--json", "--address", f"http://127.0.0.1:{free_ports(1)[0]}", cwd=tmp_path
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["profile"]) == (125, "full")
    assert (result["failure"]["origin"], result["failure"]["phase"]) == ("cluster", "cluster")
    assert "cannot reach Ray" in result["failure"]["title"]


@pytest.mark.parametrize(
    ("gpus", "profile"),
    [(Gpus(8, "amd", "MI355X"), "full"), (Gpus(8, "amd", "MI300X"), "mini-gpu"), (Gpus(), "mini")],
)
def test_the_largest_profile_that_fits_is_chosen(gpus, profile, monkeypatch):
    monkeypatch.setattr("vrepro.cluster.cluster.local_gpus", lambda: gpus)
    assert plan_run(parse_scenario(PROFILES), Cluster()).profile == profile


def test_a_job_asks_for_its_gpus_and_their_type():
    request = job_request("id", load_scenario("glm-boot").resolve(), "gcs://bundle.zip", {}, "abc")
    assert request["entrypoint_num_gpus"] == 8
    wanted = "in(AMD-Instinct-MI350X-OAM,AMD-Instinct-MI355X-OAM)"
    assert request["entrypoint_label_selector"] == {
        "ray.io/accelerator-type": wanted,
        "ray.io/node-id": "abc",
    }


def test_a_comparison_takes_what_is_left_out_from_history():
    patch = ROOT / "scenarios/patches/shared-expert-dispatch.patch"

    def sides(**given):
        before, after = given.pop("before", None), given.pop("after", None)
        pair = plan_comparison(
            "x", load_scenario("glm-boot"), Cluster(), before, after, given | {"profile": "mini"}
        )
        return [
            (side.plan.scenario.build, side.plan.scenario.backend, side.plan.scenario.patches)
            for side in pair
        ]

    assert sides() == [("0.30.0", "upstream", []), ("0.31.0", "upstream", [])]
    assert sides(patches=[patch]) == [("0.30.0", "upstream", []), ("0.30.0", "upstream", [str(patch)])]
    assert sides(after="0.35.0", backend="bundled") == [("0.30.0", "bundled", []), ("0.35.0", "bundled", [])]


def test_make_hands_a_value_over_as_one_word(tmp_path):
    hostile = f"a b'; touch {tmp_path}/x; $(shell touch {tmp_path}/y) `touch {tmp_path}/z`"
    command = [
        "make",
        "-s",
        "-o",
        "install",
        "repro",
        "VREPRO=printf '%s\\n'",
        f"SCENARIO={hostile}",
        "BUILD=0.30",
    ]
    assert subprocess.check_output(command, cwd=ROOT, text=True, env=users_env()).splitlines() == [
        "run",
        hostile,
        "--build",
        "0.30",
    ]
    assert not list(tmp_path.iterdir())


def test_the_shell_completes_commands_and_scenarios():
    def completed(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" ")), "_VREPRO_COMPLETE": "complete_bash"}
        program = Path(sys.executable).with_name("vrepro")
        return subprocess.check_output([program], env=users_env(**words), text=True).split()

    assert completed("vrepro mi") == ["minimize"]
    assert completed("vrepro run glm-") == ["glm-boot", "glm-prefill-16k", "glm-5"]


@pytest.mark.slow
@pytest.mark.parametrize("words", ["sweep --against", "sweep --build", "sweep --profile", "run --build"])
def test_an_empty_value_is_not_taken_for_the_default(words, tmp_path):
    (tmp_path / "a.yaml").write_text("{name: a, model: m, needs: {gpus: 64}}")
    done = vrepro(*words.split(), "", "a.yaml", cwd=tmp_path)
    assert done.returncode == 2 and "empty" in done.stderr and not (tmp_path / "results").exists()
