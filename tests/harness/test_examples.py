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
from vrepro.gpus import ACCELERATORS

EXAMPLES = ROOT / "examples"


def parse_ray_start(words):
    from ray.scripts.scripts import start

    options = start.make_context("start", words).params
    assert options["labels"].partition("=")[2] in {"", *(one.ray_type for one in ACCELERATORS.values())}
    return options


@pytest.mark.parametrize(
    "path", [*EXAMPLES.glob("nightly/*"), EXAMPLES / "cluster/slurm.sbatch"], ids=lambda path: path.name
)
def test_their_vrepro_commands_parse(path):
    commands = typer.main.get_command(app).commands
    found = re.findall(r"(?m)(?:bin/|^|\()vrepro (\w+)(.*?)(?= 2?>| \||$)", path.read_text())
    assert "sweep" in dict(found)
    for name, rest in found:
        commands[name].make_context(name, shlex.split(rest))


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
        given = group["rayStartParams"].items()
        parse_ray_start([f"--{name}" if value == "true" else f"--{name}={value}" for name, value in given])
