"""A dry run takes vLLM's own loader over tensors without values, and counts the work of a step."""

import json

import pytest

from tests.e2e import dry_configs as configs
from tests.support.command import ROOT, vrepro
from vrepro.scenario import dump_yaml

pytestmark = pytest.mark.slow
LAYERS = 6
LLAMA = configs.shallow(configs.LLAMA_8B, LAYERS)


def test_a_sweep_names_the_op_and_the_line_that_added_work(tmp_path, ray_address):
    keys = {"name": "llama", "model": configs.write(tmp_path / "model", LLAMA), "steps": [{"requests": {}}]}
    (tmp_path / "llama.yaml").write_text(dump_yaml(keys))
    words = ["sweep", tmp_path / "llama.yaml", "--profile", "dry", "--retries", "0"]
    words += ["--results", tmp_path / "results", "--address", ray_address]
    assert vrepro(*words).returncode == 0
    done = vrepro(*words, "--json", "--patch", ROOT / "tests/e2e/extra-copy-mutation.patch")
    assert (
        done.returncode == 1 and "most by clone at vllm/model_executor/layers/linear.py:1885" in done.stdout
    )
    files = sorted((tmp_path / "results").glob("*/result.json"))
    before, after = (json.loads(file.read_text())["metrics"]["work"] for file in files)
    for phase in ("prefill", "decode"):
        assert after[phase]["launches"] == before[phase]["launches"] + 2 * LAYERS
        assert after[phase]["host_syncs"] == before[phase]["host_syncs"]


def test_a_checkpoints_own_headers_are_loaded(run, tmp_path):
    folder = configs.write(tmp_path / "model", LLAMA)
    header = json.dumps({"model.unheard_of.weight": {"dtype": "BF16", "shape": [8], "data_offsets": [0, 16]}})
    (tmp_path / "model/model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode())
    done = run({"name": "headers", "model": "org/llama"}, "--profile=dry", "--hf-config", folder)
    assert done.exit_code == 1 and "unheard_of" in done.failure["title"]


@pytest.mark.extended
def test_a_loader_that_transposes_fails_with_only_a_config(run, tmp_path):
    keys = {"name": "defined", "model": configs.write(tmp_path / "model", LLAMA)}
    done = run(keys, "--profile=dry", "--patch", ROOT / "tests/e2e/transposed-load-mutation.patch")
    assert (done.exit_code, done.failure["step"]) == (1, "boot")
    assert "vllm/model_executor/layers/linear.py" in done.failure["files"]
