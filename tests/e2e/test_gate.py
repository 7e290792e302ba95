"""`vrepro gate` and `vrepro serve` on a checkout of the pinned release, with slips planted in it."""

import json
import re
import signal
import subprocess

import httpx
import psutil
import pytest

from tests.e2e.dry_configs import DEEPSEEK_R1, LLAMA_8B, shallow, write
from tests.support.checkouts import edit, pinned_checkout
from tests.support.command import VREPRO, still_alive, users_env, vrepro
from vrepro.process.tools import git

pytestmark = pytest.mark.slow

MOE = "vllm/model_executor/layers/fused_moe/experts/rocm_aiter_moe.py"
FUSED_BRANCH = "total_topk_weights = total_topk_weights[:token]"
SCALED = "renormalize,\n            routed_scaling_factor=routed_scaling_factor,\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    pinned_checkout(folder / "vllm")
    write(folder / "configs/deepseek-ai--DeepSeek-R1", shallow(DEEPSEEK_R1) | {"routed_scaling_factor": 2.5})
    write(folder / "configs/meta-llama--Llama-3.1-8B-Instruct", shallow(LLAMA_8B, 1))
    return folder


@pytest.fixture
def root(folder):
    git(folder / "vllm", "checkout", "--quiet", ".")
    return folder / "vllm"


@pytest.fixture
def command(folder, ray_address):
    def command(*words):
        shared = ("--hf-config", "configs", "--address", ray_address, "--parallel", 1, "--json")
        done = vrepro(*words, *shared, cwd=folder, HF_HUB_OFFLINE="1")
        return done.returncode, json.loads(done.stdout), done.stderr

    return command


def test_a_name_error_in_the_fused_shared_expert_branch_fails_the_gate(root, command):
    line = edit(root, MOE, FUSED_BRANCH, FUSED_BRANCH.replace("token", "tokens"))
    code, found, said = command("gate", root)
    assert (code, found["executed"], found["not_executed"]) == (1, {MOE: [line]}, {}), said
    assert f'File "{root}/{MOE}", line {line}' in found["runs"][0]["failure"]["excerpt"]


@pytest.mark.parametrize(
    ("name", "causes"), [("wave_size", 1), pytest.param("int32", 0, marks=pytest.mark.extended)]
)
def test_a_file_that_no_server_imports_is_imported(root, command, name, causes):
    file = "vllm/rocm_unused.py"
    (root / file).write_text(f"import torch\nVALUE = torch.{name}\n")
    try:
        code, found, said = command("gate", root)
    finally:
        (root / file).unlink()
    assert (code, found["executed"]) == (causes, {file: [1, 2]}), said
    assert [name in change["title"] for change in found["changes"]] == [True] * causes


@pytest.mark.extended
def test_a_dropped_scaling_factor_fails_the_gate_on_a_miniature(root, command):
    edit(root, MOE, SCALED, "renormalize,\n")
    code, found, said = command("gate", root)
    assert (code, {change["profile"] for change in found["changes"]}) == (1, {"mini"}), said


@pytest.mark.extended
def test_a_harmless_edit_of_the_same_lines_passes(root, command):
    first = edit(root, MOE, FUSED_BRANCH, FUSED_BRANCH.replace("[:", "[0:"))
    second = edit(
        root, MOE, SCALED, SCALED.replace("=routed_scaling_factor", "=float(routed_scaling_factor)")
    )
    code, found, said = command("gate", root)
    assert (code, found["executed"], found["only_dry"]) == (0, {MOE: [first, second + 1]}, {}), said


@pytest.mark.extended
def test_a_sweep_against_the_base_lists_the_changed_line_that_it_missed(root, command):
    missed = edit(root, MOE, FUSED_BRANCH, FUSED_BRANCH.replace("token", "tokens"))
    builds = ("--build", root, "--against", f"{root}@HEAD")
    code, found, said = command("sweep", "deepseek-r1", "--profile", "dry", *builds)
    assert (code, found["not_executed"]) == (0, {MOE: [missed]}), said


def test_serve_prints_its_address_and_a_breakpoint_in_the_worker_gives_a_prompt(root, tmp_path):
    file, start = "vllm/v1/worker/gpu_worker.py", "    def sample_tokens("
    signature = re.search(rf"{re.escape(start)}.*?:\n", (root / file).read_text(), re.DOTALL)[0]
    edit(root, file, signature, f"{signature}        breakpoint()\n")
    (tmp_path / "served.yaml").write_text("{name: served, model: mini/llama, describe: MI355X}")
    (tmp_path / "typed").write_text("p f'rank {self.rank} answers'\n")  # Once it ends, prompts go on.
    with (tmp_path / "log").open("w") as log, (tmp_path / "typed").open() as typed:
        server = subprocess.Popen(
            [*VREPRO, "serve", tmp_path / "served.yaml", "--build", root],
            stdin=typed,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=users_env(),
        )
    try:
        url, body = server.stdout.readline().strip(), {"prompt": "Hi", "max_tokens": 2}
        reply = httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False)
        assert reply.json()["usage"]["completion_tokens"] == 2
        said = (tmp_path / "log").read_text()
        assert "rank 0 answers" in said
        assert f"> {root}/{file}(" in said
        started = psutil.Process(server.pid).children(recursive=True)
    finally:
        server.send_signal(signal.SIGINT)
        server.communicate(timeout=60)
    assert (server.returncode, still_alive(started)) == (130, [])
