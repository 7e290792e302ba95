"""What a run stores and exits with, whoever reads its output and whatever its scenario holds."""

import json
import subprocess

import pytest

from tests.support.command import VREPRO, users_env, vrepro
from vrepro.scenario import dump_yaml

pytestmark = pytest.mark.slow

SECRETS = {"flag": "k3y-0f-the-server", "about": "hf_" + "aB3" * 12, "link": "pa55w0rd-of-the-wiki"}
PROBE = f"""import sys
print(sys.argv)
assert sys.argv[2][::-1] == {SECRETS["flag"][::-1]!r} and open("limit.json").read() == "7"
"""


@pytest.fixture
def words(tmp_path, stand_in, ray_address):
    (tmp_path / "probe.py").write_text(PROBE)
    (tmp_path / "limit.json").write_text("7")
    scenario = {
        "name": "guarded",
        "build": stand_in["build"],
        "about": f"Log in with {SECRETS['about']}",
        "links": [f"https://me:{SECRETS['link']}@wiki.example.org/page"],
        "steps": [{"script": {"path": "probe.py", "args": ["--api-key", SECRETS["flag"]]}}],
    }
    (tmp_path / "a.yaml").write_text(dump_yaml(scenario))
    return [str(tmp_path / "a.yaml"), "--results", str(tmp_path / "results"), "--address", ray_address]


def test_a_script_gets_its_secret_and_its_data_and_no_secret_is_kept(words, tmp_path):
    swept, store = vrepro("sweep", *words, "--json"), tmp_path / "results"
    assert [run["verdict"] for run in json.loads(swept.stdout)["runs"]] == ["pass"]
    texts = [swept.stdout, swept.stderr, vrepro("check", words[0], "--json").stdout]
    texts += [
        vrepro("export", "latest", "--format", form, "--results", store).stdout
        for form in ("script", "markdown")
    ]
    assert all(texts)
    texts += [file.read_bytes().decode(errors="replace") for file in store.rglob("*") if file.is_file()]
    assert [name for name, secret in SECRETS.items() if any(secret in text for text in texts)] == []


def test_a_reader_that_leaves_changes_neither_the_exit_code_nor_the_store(words, tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*VREPRO, "run", *words], env=users_env(), **pipes) as process:
        process.stdout.close()
    [stored] = tmp_path.glob("results/*/result.json")
    assert (process.returncode, json.loads(stored.read_text())["verdict"]) == (0, "pass")


def test_output_to_a_full_disk_is_named():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = subprocess.run([*VREPRO, "list"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (
        done.returncode == 125 and "No space left on device" in done.stderr and "Traceback" not in done.stderr
    )
