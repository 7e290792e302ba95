import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import ROOT, remove_exports_folder, users_env
from vrepro.process.ports import free_ports
from vrepro.scenario import load_scenario

pytestmark = pytest.mark.slow

THE_BUG = "has no attribute 'record_logical_topk_ready'"


def test_the_tutorials_commands_do_what_it_says(tmp_path):
    for folder in ("scenarios", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    too_long_for_sockets = tmp_path / ("t" * 110)
    too_long_for_sockets.mkdir()
    env = users_env(TMPDIR=str(too_long_for_sockets), HF_HUB_OFFLINE="1")
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    said = []
    for block in re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text()):
        script = re.sub(
            r"(?m)^(.*?) +# exits (\d+)$", r'status=0; \1 || status=$?; [ "$status" = \2 ]', block
        )
        env["PORT"] = str(free_ports(1)[0])
        done = subprocess.run(
            ["bash", "-e", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, block + done.stdout + done.stderr
        said.append(done.stdout)
    export = said[2]
    remove_exports_folder(export)
    comment = (tmp_path / "comment.md").read_text()
    assert "Reproduced on vLLM 0.30.0" in comment and "fixed in 0.31.0" in comment, comment
    assert THE_BUG in comment and THE_BUG in export.partition("evidence")[2], export
    assert "| verdict | fail | pass |" in (tmp_path / "table.md").read_text()
    assert load_scenario(str(tmp_path / "glm-flash.yaml")).resolve("mini").describe == "MI350X"
