"""The examples of docs/python.md, on real Ray."""

import asyncio
import re

import pytest

import vrepro
from tests.support.command import ROOT
from tests.support.repositories import commit

pytestmark = pytest.mark.slow
FIRST, *LATER = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())


@pytest.mark.parametrize(
    "later", [pytest.param([], id="first"), pytest.param(LATER, id="all", marks=pytest.mark.extended)]
)
def test_the_examples_do_what_they_say(later, tmp_path, monkeypatch, ray_address):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", ray_address)
    exec("\n".join([FIRST, *later]), {})


def test_a_run_inside_an_event_loop_fails_at_the_builds_breakpoint(tmp_path, ray_address):
    commit(tmp_path / "vllm", {"vllm/__init__.py": "", "vllm/layer.py": "breakpoint()\nSIZE = 1\n"})
    (tmp_path / "probe.py").write_text("import vllm.layer")
    (tmp_path / "toy.yaml").write_text("{name: toy, build: ./vllm, steps: [{script: probe.py}]}")

    async def notebook_cell():
        return vrepro.run(tmp_path / "toy.yaml", address=ray_address, results=tmp_path / "results")

    result = asyncio.run(notebook_cell())
    assert result.verdict == "fail" and "BdbQuit" in result.failure.title
