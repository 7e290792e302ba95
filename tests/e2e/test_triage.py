"""Whole triages on real Ray and real vLLM. The tutorial's test has one more."""

import json
import re
import shutil

import pytest

from tests.e2e.dry_configs import LLAMA_8B, shallow
from tests.support.command import ROOT, vrepro
from vrepro.builds.spec import PINNED_RELEASE

pytestmark = pytest.mark.slow

HOSTILE = """vLLM 0.36.0 hangs on my MI300X.
```sh
touch {trap}/script; echo $(touch {trap}/substitution)
export PYTHONPATH={trap} LD_PRELOAD={trap}/a.so VLLM_CACHE_ROOT={trap}/cache TRITON_CACHE_DIR={trap}/triton
export VLLM_LOGGING_CONFIG_PATH={trap}/logging.json
vllm serve org/m --max-model-len 1024 --trust-remote --tool-parser-plugin {trap}/sitecustomize.py \\
  --worker-extension-cls sitecustomize.Worker -cc.cache_dir={trap}/compiled --download-dir {trap}/downloads
```
```python
open("{trap}/python", "w")
```
"""


@pytest.fixture
def triage(tmp_path, ray_address):
    def triage(report, config, *more):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/config.json").write_text(json.dumps(config))
        options = [
            "--hf-config",
            tmp_path / "model",
            "--results",
            tmp_path / "results",
            "--address",
            ray_address,
        ]
        done = vrepro(
            "triage", "-", *options, "--json", *more, stdin=report, cwd=tmp_path, HF_HUB_OFFLINE="1"
        )
        assert "outcome" in done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    return triage


def test_a_hostile_report_of_a_hang_runs_nothing_and_is_not_called_fixed(triage, tmp_path):
    trap = tmp_path / "trap"
    trap.mkdir()
    (trap / "sitecustomize.py").write_text(f"open('{trap}/imported', 'w')\n")
    shutil.copytree(trap, tmp_path / "model")
    config = shallow(LLAMA_8B, 1) | {"auto_map": {"AutoConfig": "sitecustomize.Config"}}
    code, answer = triage(HOSTILE.format(trap=trap), config)
    assert (code, answer["outcome"], answer["fixed_in"]) == (1, "not_reproduced", None), answer["summary"]
    assert "MI300X" in answer["next_step"]
    assert [path.name for path in trap.iterdir()] == ["sitecustomize.py"]
    assert {path.name for path in tmp_path.iterdir()} == {"trap", "model", "results"}


def test_a_posted_miniature_fails_in_the_same_way_in_an_empty_folder(triage, tmp_path, ray_address):
    report = (
        f"vLLM {PINNED_RELEASE}\n```\nvllm serve /models/mine --attention-backend ROCM_AITER_MLA\n```\n"
        "`ValueError: Selected backend AttentionBackendEnum.ROCM_AITER_MLA is not valid for this`"
    )
    code, answer = triage(report, shallow(LLAMA_8B, 1), "--profile", "mini", "--until", "reproduce")
    assert code == 0 and str(tmp_path) not in answer["markdown"], answer["markdown"]
    scenario, command = re.findall(r"(?s)```(?:yaml|sh)\n(.*?)```", answer["markdown"])
    shutil.rmtree(tmp_path / "model")
    (empty := tmp_path / "empty").mkdir()
    (empty / "scenario.yaml").write_text(scenario)
    done = vrepro(*command.split()[1:], "--json", "--address", ray_address, cwd=empty, HF_HUB_OFFLINE="1")
    assert json.loads(done.stdout)["failure"]["signature"] == answer["failure"]["signature"], done.stderr


def test_vllms_refusal_corrects_a_guessed_number_of_gpus(triage):
    config = shallow(LLAMA_8B, 1) | {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 768}
    code, answer = triage(f"vLLM {PINNED_RELEASE} hangs with org/Odd-7B on 4x MI355X.", config)
    assert (code, answer["outcome"]) == (1, "not_reproduced"), answer["markdown"]
    assert [run["is_our_setup"] for run in answer["runs"]] == [True, False]
    assert "--tensor-parallel-size 2" in answer["findings"][0]


@pytest.mark.extended
def test_the_turboquant_report_leads_to_its_fix_and_its_one_flag(triage):
    report = (ROOT / "examples/reports/turboquant.md").read_text().replace(" --max-model-len 4096", "")
    code, answer = triage(report, shallow(LLAMA_8B, 6))
    assert (code, answer["build"], answer["fixed_in"]) == (0, "0.30.0", "0.31.0"), answer["markdown"]
    assert "It needs --kv-cache-dtype." in answer["findings"]
