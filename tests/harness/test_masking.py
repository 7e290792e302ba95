"""No secret of a script, or of a file that it names, is stored or leaves the store."""

import json
import shutil
import zipfile

import pytest

from tests.support.bench import Bench
from tests.support.command import vrepro
from tests.support.nights import Nights
from vrepro.diagnose import make_cause
from vrepro.records import Failure, StepRecord
from vrepro.report.site.pages import write_site
from vrepro.runs import Plan
from vrepro.scenario import parse_scenario
from vrepro.search.triage.symptom import read_symptom

SECRET = "q7Made0Up1For2This3Test4"
BUG = Failure.of(make_cause("python_exception", "the bug"), "s")


def stored(tmp_path, files, failure=None):
    for name, text in files.items():
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    scenario = parse_scenario("{name: toy, steps: [{script: probe.py}]}", folder=tmp_path).resolve()
    bench = Bench(tmp_path / "results")
    bench.behaviour = lambda *_: {"steps": [StepRecord(name="s", kind="script")], "failure": failure}
    return bench.store / bench.run(Plan(scenario, "full"), None, None).id


def everything_in(folder):
    for archive in list(folder.rglob("*.zip")):
        zipfile.ZipFile(archive).extractall(archive.with_suffix(""))
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file()).replace(b"\0", b"")


@pytest.mark.parametrize(
    "files",
    [
        {"probe.py": "open('token.txt')", "token.txt": f"{SECRET}\n"},
        {"probe.py": "open('hf_token')", "hf_token": f"{SECRET}\r\n".encode("utf-16")},
        {"probe.py": "open('notes.txt')", "notes.txt": f"use hf_{SECRET} here"},
        {"probe.py": "open('creds.json')", "creds.json": json.dumps({"hub": SECRET})},
        {"probe.py": "open('prod.env')", "prod.env": f"A=1\nSERVICE_PASSWORD={SECRET}\n"},
        {"probe.py": f"TOKEN = '{SECRET}'"},
        {"probe.py": f"token: str = '{SECRET}'"},
        {"probe.py": f"os.environ.setdefault('HF_TOKEN', '{SECRET}')"},
        {"probe.py": f"get(url, headers={{'Authorization': 'Token {SECRET}'}})"},
        {"probe.py": "import helper", "helper.py": f"run(['curl', '--api-key', '{SECRET}'])"},
    ],
    ids=lambda files: str(list(files.values())[-1])[:14] + list(files)[-1],
)
def test_the_store_holds_no_secret_of_an_input(tmp_path, files):
    run = stored(tmp_path, files)
    assert {file.name for file in run.glob("inputs/1/*")} == set(files)
    assert SECRET.encode() not in everything_in(run)


def test_code_that_only_names_secrets_is_stored_as_it_is(tmp_path):
    files = {
        "probe.py": "token = tokenizer.encode(text)\nAPI_KEY = os.environ['API_KEY']\nHF_TOKEN = fallback\n"
        "METRIC_KEY = 'throughput'\nweight_key = 'model.layers.0.weight'\nOpenAI(api_key='EMPTY')\n"
        "headers = {'Authorization': f'Bearer {token}'}\nopen('tokens.json')\n",
        "tokens.json": json.dumps({"secret": 12345678, "ids": [151643000]}),
    }
    assert {file.name: file.read_text() for file in stored(tmp_path, files).glob("inputs/1/*")} == files


def test_what_an_earlier_vrepro_stored_unmasked_stays_in_the_store(tmp_path):
    run = stored(tmp_path, {"probe.py": "open('token.txt')", "token.txt": SECRET}, BUG)
    shutil.copy(tmp_path / "token.txt", run / "inputs/1")
    (run / "step-script-1.log").write_text(f"sent {SECRET}\n")
    result = json.loads((run / "result.json").read_text())
    result["failure"] |= {"excerpt": f"sent {SECRET}", "title": f"refused 'Authorization': 'Token {SECRET}'"}
    (run / "result.json").write_text(json.dumps(result))
    site = everything_in(write_site(run.parent)[0].parent)
    assert b"sent [redacted]" in site and SECRET.encode() not in site
    for form in ("script", "markdown"):
        exported = vrepro("export", run, "--format", form).stdout
        assert "token.txt" in exported and SECRET not in exported


def test_a_secret_in_an_old_title_reaches_no_page(tmp_path):
    night = Nights(Bench(tmp_path / "results"), tmp_path)
    for run in night(f"ValueError: {SECRET} was refused").cells[0].runs:
        with (night.bench.store / run / "scenario.yaml").open("a") as scenario:
            scenario.write(f"env: {{HUB_TOKEN: {SECRET}}}\n")
    (night.bench.store / "index.sqlite").unlink()
    site = everything_in(write_site(night.bench.store)[0].parent)
    assert b"[redacted] was refused" in site and SECRET.encode() not in site
    for command in (["history"], ["report", "--format", "markdown"], ["report", "--format", "junit"]):
        said = vrepro(*command, "--results", night.bench.store).stdout
        assert "was refused" in said and SECRET not in said


@pytest.mark.parametrize("key", [SECRET, "letmeinplease"])
def test_a_reports_key_is_masked_where_its_exception_quotes_it(key):
    symptom = read_symptom(f"vllm serve m --api-key {key}\n```\nValueError: {key} is no valid header\n```")
    assert symptom.title == "ValueError: [redacted] is no valid header"
