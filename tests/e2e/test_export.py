import json
import re
import subprocess

import pytest
import yaml
from markdown_it import MarkdownIt

from tests.support.command import remove_exports_folder, users_env, vrepro
from vrepro.process.ports import free_ports

pytestmark = pytest.mark.slow


def test_an_export_sends_the_same_traffic_and_keeps_text_as_text(run, stand_in, tmp_path):
    hostile = f"'\"; touch {tmp_path}/ran; $(touch {tmp_path}/ran) `touch {tmp_path}/ran`\n```\n<script>\\"
    flags = {
        "record": str(tmp_path / "traffic"),
        "note": hostile,
        "config": {"a": hostile, "b": 1},
        "switch": True,
    }
    steps = [{"requests": {"count": 3, "prompt_tokens": [5, 50]}}, {"requests": {"prompt": hostile}}]
    expect = {"kv_cache_gib": {"min": 13}}
    keys = {"about": hostile, "env": {"KNOB": hostile}, "flags": flags, "steps": steps}
    done = run(stand_in | keys)
    traffic = (tmp_path / "traffic").read_text()
    (tmp_path / "traffic").unlink()

    def replay():
        (tmp_path / "repro.sh").write_text(vrepro("export", done.folder).stdout)
        env = users_env(PORT=str(free_ports(1)[0]))
        replayed = subprocess.run(["bash", tmp_path / "repro.sh"], capture_output=True, text=True, env=env)
        remove_exports_folder(replayed.stdout)
        return replayed

    assert replay().returncode == 0
    assert (tmp_path / "traffic").read_text() == traffic
    assert not (tmp_path / "ran").exists()

    imported = yaml.safe_load(vrepro("import", tmp_path / "repro.sh").stdout)
    assert (imported["model"], imported["env"], imported["flags"]) == ("some/model", keys["env"], flags)

    with (done.folder / "scenario.yaml").open("a") as file:
        file.write(f"expect: {json.dumps(expect)}\n")
    failed = replay()
    assert failed.returncode == 1
    assert "kv_cache_gib is 12.5" in failed.stdout
    assert hostile in json.loads(re.search(r"arguments: (.*) token", failed.stdout)[1])

    html = MarkdownIt().render(vrepro("export", done.folder, "--format", "markdown").stdout)
    assert "<script>" not in html
    assert "&lt;script&gt;" in html
