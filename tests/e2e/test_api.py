"""The examples of docs/python.md, on real Ray."""

import re

import pytest

from tests.support.command import ROOT

pytestmark = pytest.mark.slow
FIRST, *LATER = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())


@pytest.mark.parametrize(
    "later", [pytest.param([], id="first"), pytest.param(LATER, id="all", marks=pytest.mark.extended)]
)
def test_the_examples_do_what_they_say(later, tmp_path, monkeypatch, ray_address):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", ray_address)
    exec("\n".join([FIRST, *later]), {})
