"""The examples' commands, against the parsers that read them. No Kubernetes, Slurm or CI service runs."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import typer
import yaml

from tests.support.command import ROOT
from vrepro.cli import app
from vrepro.cluster.cluster import Cluster
from vrepro.gpus import ACCELERATORS
from vrepro.search.sweep.cells import SweepSelection, plan_cells

EXAMPLES = ROOT / "examples"


def parse_ray_start(words):
    from ray.scripts.scripts import start

    options = start.make_context("start", words).params
    assert options["labels"].partition("=")[2] in {"", *(one.ray_type for one in ACCELERATORS.values())}
    return options


def commands_in(path):
    commands = typer.main.get_command(app).commands
    found = re.findall(r"(?m)(?:bin/|^|\()vrepro (\w+)(.*?)(?= 2?>| \||$)", path.read_text())
    return {name: commands[name].make_context(name, shlex.split(rest)).params for name, rest in found}


@pytest.mark.parametrize(
    "path", [*EXAMPLES.glob("nightly/*"), EXAMPLES / "cluster/slurm.sbatch"], ids=lambda path: path.name
)
def test_their_commands_parse_and_download_only_the_headline_models(path):
    def models(tags):
        selection = SweepSelection(tags=tags, options={"profile": "full"})
        return {cell.plan.scenario.model for cell in plan_cells(selection, Cluster())[0]} - {None}

    if gate := (commands := commands_in(path)).get("gate"):
        assert gate["profile"] is None  # Only `full` would download weights.
        return
    sweep = commands["sweep"]
    assert sweep["profile"] == "dry" or models(sweep["tags"] or ()) == models(["headline"])


def test_the_gate_needs_nothing_that_a_forks_pull_request_lacks():
    assert not re.search(r"\b(vars|secrets)\.", (EXAMPLES / "nightly/github-actions-gate.yml").read_text())


@pytest.mark.parametrize(
    ("path", "schema"),
    [
        ("github-actions.yml", "github-workflows"),
        ("github-actions-gate.yml", "github-workflows"),
        ("buildkite.yml", "buildkite"),
    ],
)
@pytest.mark.slow
def test_pipelines_fit_their_published_schemas(path, schema):
    command = [
        sys.executable,
        "-m",
        "check_jsonschema",
        f"--builtin-schema=vendor.{schema}",
        EXAMPLES / "nightly" / path,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_ray_takes_what_the_cluster_examples_give_it(tmp_path):
    (tmp_path / "ray").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "ray").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    for role in ("head", "worker"):
        said = subprocess.check_output(
            ["bash", EXAMPLES / "cluster/bare-metal.sh", role, "10.0.0.1"], env=env, text=True
        )
        options = parse_ray_start(said.split()[1:])
        assert (options["head"], options["num_gpus"]) == (role == "head", 8)
    subprocess.run(["bash", "-n", EXAMPLES / "cluster/slurm.sbatch"], check=True)
    spec = yaml.safe_load((EXAMPLES / "cluster/kuberay.yaml").read_text())["spec"]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        assert "labels" not in group["rayStartParams"]  # KubeRay refuses it, and fills it from the group's.
        labels = {"labels": ",".join(map("=".join, group.get("labels", {}).items()))}
        given = (group["rayStartParams"] | labels).items()
        parse_ray_start([f"--{name}" if value == "true" else f"--{name}={value}" for name, value in given])
    assert "ray.io/accelerator-type" in spec["workerGroupSpecs"][0]["labels"]


@pytest.mark.parametrize(("joined", "code"), [(2, 0), (1, 125)])
def test_the_slurm_script_sweeps_only_once_every_node_has_joined(joined, code, tmp_path):
    programs = {
        "scontrol": "echo localhost; echo other",
        "srun": 'echo "$@" >>srun.log',
        "sleep": "",
        "openssl": "echo token",
        "vrepro": f"""echo "$1" >>vrepro.log; yes '"free_gpus"' | head -{joined}""",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_NODELIST": "n[1-2]"}
    command = ["bash", EXAMPLES / "cluster/slurm.sbatch"]
    assert subprocess.run(command, cwd=tmp_path, env=env, capture_output=True).returncode == code
    assert ("sweep" in (tmp_path / "vrepro.log").read_text()) == (code == 0)
    started = sorted(line.split()[-2:] for line in (tmp_path / "srun.log").read_text().splitlines())
    assert started == [["head", "127.0.0.1"], ["worker", "127.0.0.1"]]


def test_the_workflow_for_the_newest_release_scans_it_and_can_pin_it():
    workflow = ROOT / ".github/workflows/newest-vllm.yml"
    assert commands_in(workflow)["doctor"]["build"] == "latest"
    pattern, file = re.search(r'sed -i "s/(.*?)/.*" (\S+)', workflow.read_text()).groups()
    assert len(re.findall(pattern, (ROOT / file).read_text(), re.MULTILINE)) == 1
