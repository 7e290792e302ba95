"""Several servers on one node, behind the real vllm-router."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import remove_exports_folder, users_env, vrepro
from vrepro.builds.cache import Cache
from vrepro.node.parts.connectors import router_folder
from vrepro.scenario.wiring import ROUTER_MODULE

pytestmark = pytest.mark.slow

MUTATION = Path(__file__).with_name("block-offset-mutation.patch")
SHORT = [
    {"name": "traffic", "requests": {"count": 2, "prompt_tokens": [20, 70], "output_tokens": 2}},
    {"name": "reference", "logprobs": {"reference": "transformers", "texts": ["1 + 1 = 2"]}},
]
ONLY_SHORT = ["--set", f"steps={json.dumps(SHORT)}", "--set", "expect.accuracy=null"]


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def replay(done, folder):
    with Cache() as cache:
        router = f'#!/bin/sh\nPYTHONPATH={router_folder(cache)} exec {sys.executable} -m {ROUTER_MODULE} "$@"'
    (folder / "router").write_text(router)
    (folder / "router").chmod(0o755)
    (folder / "repro.sh").write_text(vrepro("export", done.folder).stdout)
    env = users_env(ROUTER=str(folder / "router"))
    replayed = subprocess.run(["bash", folder / "repro.sh"], capture_output=True, text=True, env=env)
    remove_exports_folder(replayed.stdout)
    return replayed


@pytest.mark.parametrize("profile", ["mini", extended("mini-read"), extended("mini-nixl")])
def test_prompts_are_transferred_and_decoded_rightly(run, profile):
    done = run("prefill-decode", "--profile", profile, *ONLY_SHORT)
    assert done.exit_code == 0, done.stderr
    assert done.result["metrics"]["transferred_share"] >= 0.99
    reference = done.result["steps"][1]["metrics"]
    assert "decode after a transfer" in reference["covered"] and reference["score"] < 1
    assert [(one["name"], bool(one["metrics"]["kv_cache_tokens"])) for one in done.result["servers"]] == [
        ("prefill", True),
        ("decode", True),
    ]


@pytest.mark.parametrize("profile", ["mini-nixl", extended("mini")])
def test_a_wrong_block_offset_fails_the_reference(run, profile):
    done = run("prefill-decode", "--profile", profile, *ONLY_SHORT, "--patch", MUTATION)
    assert (done.exit_code, done.failure["step"]) == (1, "reference"), done.stderr
    assert "first in layer 0's attention" in done.failure["title"]
    assert done.result["metrics"]["transferred_share"] >= 0.99


@pytest.mark.extended
def test_right_answers_without_a_transfer_fail(run):
    steps = ["--set", f"steps={json.dumps(SHORT[:1])}", "--set", "expect=null"]
    lost = Path(__file__).with_name("no-transfer-mutation.patch")
    done = run("prefill-decode", "--profile", "mini-nixl", *steps, "--patch", lost)
    assert (done.exit_code, done.failure["title"]) == (1, "transferred_share is 0, expected >= 0.9")


@pytest.mark.extended
def test_the_shipped_scenario_keeps_its_accuracy(run):
    done = run("prefill-decode", "--profile", "mini-nixl")
    assert done.exit_code == 0 and done.result["metrics"]["accuracy"] >= 0.9


@pytest.mark.extended
@pytest.mark.parametrize("profile", ["mini", "mini-nixl"])
def test_an_export_proves_the_transfer(run, tmp_path, profile):
    replayed = replay(run("prefill-decode", "--profile", profile, *ONLY_SHORT), tmp_path)
    assert replayed.returncode == 0, replayed.stderr + replayed.stdout
    assert "transferred_share is 1" in replayed.stdout and "no difference found" in replayed.stdout


@pytest.mark.extended
def test_a_dry_run_takes_each_role_alone(run, headline_configs):
    done = run("prefill-decode", "--profile", "dry", "--hf-config", headline_configs)
    assert done.exit_code == 0, done.stderr
    assert [one["metrics"]["kv_cache_gib"] > 100 for one in done.result["servers"]] == [True, True]
    assert not (done.folder / "router.log").exists() and "transferred_share" not in done.result["metrics"]


def pair(stand_in, first=None, second=None, **keys):
    servers = {"first": {"flags": first or {}}, "second": {"flags": second or {}}}
    return stand_in | {"servers": servers, "steps": [{"requests": {"count": 4}}]} | keys


def test_steps_go_to_the_router_or_to_one_server_and_so_does_an_export(run, stand_in, tmp_path):
    files = [tmp_path / "first", tmp_path / "second"]
    steps = [{"requests": {"count": 4}}, {"requests": {"count": 3}, "to": "second"}]
    done = run(pair(stand_in, *({"record": str(file)} for file in files), steps=steps))
    assert done.exit_code == 0, done.stderr
    assert [len(file.read_text().splitlines()) for file in files] == [2, 5]
    replayed = replay(done, tmp_path)
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
    assert [len(file.read_text().splitlines()) for file in files] == [4, 10]
    assert "vllm-router" in vrepro("export", done.folder, "--format", "markdown").stdout


@pytest.mark.parametrize(
    ("how", "kind"),
    [("exit-0", "native_crash"), extended("hang", "stall"), extended("fault", "gpu_memory_fault")],
)
def test_the_server_at_fault_is_the_first_cause_and_not_the_routers_error(run, stand_in, how, kind):
    done = run(pair(stand_in, second={"misbehave": how}, timeouts={"stall": 6}))
    assert (done.exit_code, done.failure["kind"]) == (1, kind), done.stderr
    assert how == "hang" or done.failure["server"] == "second"
    assert "##### first-" in (done.folder / "stacks.txt").read_text()
    assert vrepro("report", "--results", done.folder.parent).returncode == 0
    [page] = (done.folder.parent / "report/runs").glob("*.html")
    assert "the first cause" in page.read_text() and "second on " in page.read_text()


def test_a_port_that_is_taken_or_a_connector_that_is_lacking_starts_no_server(run, stand_in):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run(pair(stand_in, second={"port": taken.getsockname()[1]}))
    assert done.exit_code == 125 and "second cannot have port" in done.failure["title"]
    roles = {role: {"role": role} for role in ("prefill", "decode")}
    lacking = run(stand_in | {"servers": roles, "transfer": {"connector": "nixl"}})
    assert lacking.exit_code == 125 and "has no NixlConnector; use a newer" in lacking.failure["title"]
    assert not [*done.folder.glob("*.log"), *lacking.folder.glob("*.log")]
