"""The parts of a dry run, without a server. It changes torch for good, so each case has its own process."""

import json
import os
import subprocess
import sys

import httpx
import huggingface_hub
import pytest
import torch

from vrepro_backends.emulation.config import Config
from vrepro_backends.emulation.modes.dry import layers
from vrepro_backends.emulation.modes.dry.model import folder

PRELUDE = """
import resource, torch, vllm.platforms.rocm
from vrepro_backends.emulation.modes.dry import operations, worker
import aiter
from vrepro_backends.emulation.aiter.table import AITER
ROWS = {row.name: row.member for row in AITER}
def raised(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
operations.DryOperations(worker.run_custom_op).__enter__().most_indices = operations.MOST_INDICES
"""
CASES = """
weight = torch.empty(1 << 17, 1 << 18, dtype=torch.bfloat16, device="cuda").uniform_()
rows = torch.zeros(64, 1 << 18, dtype=torch.bfloat16, device="cuda")
product = rows @ weight.T
assert (product.shape, product.device.type) == ((64, 1 << 17), "cuda")
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 3 << 20, "64 GiB of weights were not touched"
assert "mat1 and mat2 shapes cannot be multiplied" in raised(lambda: rows @ weight), "a GPU's words"
assert torch.arange(100_000, device="cuda").cumsum(0)[-1].item() == 99_999 * 50_000
assert raised(lambda: weight[torch.tensor([1 << 17], device="cuda")])
small = torch.zeros(2, 8, 512, dtype=torch.bfloat16, device="cuda")
assert "requires gfx950" in raised(lambda: ROWS["mla_gluon"](small, small, small, small, small, small, 1.0))
with torch._subclasses.FakeTensorMode():  # as in vLLM's JIT warm-up
    argument = torch.empty_strided((4, 8), (16, 1), dtype=torch.bfloat16, device="cuda")
assert (argument.stride(), argument.device.type) == ((16, 1), "cuda")
ids = torch.zeros(3, 2, dtype=torch.int32, device="cuda")
sizes = [len(one) for one in ROWS["moe_sorting"](ids, ids.float(), 4, 64, torch.half, 16)]
assert sizes == [68, 68, 5, 2, 3]
parts = ROWS["custom_fused_qknorm_ar"](None, small[0], small[0, 0, :256], small[0, 0, :128], 1e-6)
assert [part.shape for part in parts] == [(8, 256), (8, 128), (8, 128)]
shuffled = torch.nn.Parameter(ROWS["shuffle_weight"](rows).data, requires_grad=False)
assert "shuffled twice" in raised(lambda: ROWS["shuffle_weight_a16w4"](shuffled.unsqueeze(0), 16, True))
ROWS["shuffle_weight"](shuffled.copy_(rows))  # as when weights are loaded again
from aiter import hipb_mm  # The build imports it, and it has no row.
assert "Untestable" in raised(hipb_mm) and not hasattr(aiter, "no_such_kernel")
"""


@pytest.fixture(autouse=True)
def events(tmp_path, monkeypatch):
    monkeypatch.setenv("VREPRO_EVENTS", str(tmp_path / "events"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return lambda: [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]


@pytest.mark.slow
def test_large_tensors_get_shapes_and_indices_get_values(events, tmp_path):
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/torch_bindings.cpp").write_text('ops.def("scale(Tensor! out) -> ()");')
    variables = Config("MI300X", "dry", op_sources=str(tmp_path)).as_env()
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + CASES], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert any("--aiter pinned" in event.get("reason", "") for event in events())


@pytest.mark.parametrize("trusted", [False, True])
def test_weights_are_never_taken_and_code_only_if_trusted(tmp_path, trusted):
    (model := tmp_path / "model").mkdir()
    for name in ("config.json", "tokenizer.json", "modeling.py", "model.safetensors", "pytorch_model.bin"):
        (model / name).write_text("{}")
    gathered = {file.name for file in folder.gather(str(model), trusted=trusted, loads=False).iterdir()}
    assert gathered == {"config.json", "tokenizer.json", *["modeling.py"] * trusted}


@pytest.mark.parametrize(
    ("error", "said"), [("GatedRepoError", "HF_TOKEN"), ("RepositoryNotFoundError", "the Hub")]
)
def test_a_config_that_cannot_be_had_names_the_fix(monkeypatch, error, said):
    def refuse(name, **options):
        response = httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1/"))
        raise getattr(huggingface_hub.errors, error)(name, response=response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(Exception, match=f"{said}.*--hf-config"):
        folder.gather("some/model", trusted=False, loads=False)


@pytest.mark.parametrize("shares_state", [False, True])
def test_layers_are_skipped_only_while_none_needs_another(shares_state, monkeypatch):
    monkeypatch.delenv("VREPRO_EVENTS", raising=False)
    ran, left = [], {}

    class Layer(torch.nn.Module):
        def forward(self, positions):
            number = list(model.layers).index(self)
            assert not (shares_state and number) or left[number - 1] == len(positions)
            left[number] = len(positions)
            ran.append(number)
            return positions

    def run(tokens):
        ran.clear()
        for layer in model.layers:
            layer(torch.arange(tokens))
        return set(ran)

    model = torch.nn.Module()
    model.layers = torch.nn.ModuleList(Layer() for _ in range(4))
    layers.allow_abridging(model)
    assert run(8) == {0, 1, 2, 3}
    with layers.abridged(from_tokens=2):
        assert run(4) == ({0, 1, 2, 3} if shares_state else {0, 3})
        assert run(1) == {0, 1, 2, 3}
