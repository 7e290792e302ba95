"""`vrepro explain` and `vrepro import`, as a user runs them."""

import gzip
import json
import subprocess
import sys

from tests.harness.diagnose import logs
from vrepro.scenario import parse_scenario


def vrepro(*arguments, given=b""):
    done = subprocess.run([sys.executable, "-m", "vrepro.cli", *arguments], input=given, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_explain_prints_one_flat_document_and_exits_0_for_a_failure():
    code, out, _ = vrepro("explain", "-", "--json", given=gzip.compress((logs.UP + logs.FAULT).encode()))
    document = json.loads(out)
    assert (code, document["kind"], document["memory_faults"]) == (0, "gpu_memory_fault", 1)
    assert document["kv_cache_tokens"] is None


def test_explain_shows_markup_as_text_and_drops_escape_codes():
    _, out, _ = vrepro("explain", "-", given=logs.in_worker("KeyError: [/bold]\x1b[2J[red]x\x1bc").encode())
    assert out.startswith("python_exception: KeyError: [/bold][red]x")
    assert "\x1b" not in out


def test_a_file_that_cannot_be_read_is_bad_input(tmp_path):
    code, _, error = vrepro("explain", str(tmp_path))
    assert code == 2
    assert "Is a directory" in error


def test_import_prints_a_scenario_and_its_notes_apart():
    code, out, error = vrepro("import", "-", given=b"HF_TOKEN=made-up-value vllm serve org/m -tp 2")
    assert (code, parse_scenario(out).resolve().needs.gpus) == (0, 2)
    assert "HF_TOKEN is left out" in error
    assert "made-up" not in out + error
