"""Whole triages on real Ray and real vLLM. The tutorial's test has one more."""

import json
import shutil

import pytest

from tests.e2e.dry_configs import LLAMA_8B, shallow
from tests.support.command import ROOT, vrepro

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


@pytest.mark.extended
def test_the_turboquant_report_leads_to_its_fix_and_its_one_flag(triage):
    report = (ROOT / "examples/reports/turboquant.md").read_text().replace(" --max-model-len 4096", "")
    code, answer = triage(report, shallow(LLAMA_8B, 6))
    assert (code, answer["build"], answer["fixed_in"]) == (0, "0.30.0", "0.31.0"), answer["markdown"]
    assert "It needs --kv-cache-dtype." in answer["findings"]
