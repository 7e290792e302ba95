"""The miniatures' logprobs in a real engine against transformers, under both backends."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import vrepro_backends
from tests.backends.paths import MINIATURES

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plugin")]
extended = pytest.mark.extended

HERE = Path(__file__).parent
PLUGIN_SITE = (Path(vrepro_backends.__file__).parent / "bundled" / "site").resolve()


def run(*arguments, env):
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("deepseek", "bundled"),
        ("glm", "bundled"),
        pytest.param("glm-dsa", "bundled", marks=extended),
        pytest.param("deepseek", "upstream", marks=extended),
        pytest.param("glm", "upstream", marks=extended),
        pytest.param("glm-dsa", "upstream", marks=extended),
    ],
)
def test_logprobs_match_transformers_within_bf16_noise(name, backend, tmp_path, ops_recorded):
    env = os.environ | {"VLLM_ROCM_USE_AITER": "1", "VREPRO_BACKEND": backend}
    if backend == "upstream":
        paths = env["PYTHONPATH"].split(os.pathsep)
        env["PYTHONPATH"] = os.pathsep.join(path for path in paths if Path(path).resolve() != PLUGIN_SITE)
    model = MINIATURES / name
    if name == "deepseek":
        env["VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS"] = "1"
    else:
        run("-m", "vrepro_backends.miniature", model, model := tmp_path / name, env=env)

    figures = json.loads(run(HERE / "parity.py", model, env=env))

    attention = "mla" if name == "deepseek" else "sparse_mla"
    assert ((attention, "bundled/torch") in ops_recorded()) == (backend == "bundled")
    # With the same discrete choices, vLLM is as close to fp32 as transformers in bf16 is: no outliers.
    ours, noise = figures["vllm_same"], figures["bf16_same"]
    assert ours["mean"] < 1.5 * noise["mean"]
    assert ours["max"] < 3 * noise["max"]
    # And its choices are the fp32 model's, but for a few near-ties.
    assert figures["routing_flips"] < 0.02 * figures["tokens"]
    assert figures["widest_flip_margin"] < 0.02
    if attention == "sparse_mla":
        assert figures["position_overlap"]["mean"] > 0.97
        assert figures["position_overlap"]["min"] > 0.85
