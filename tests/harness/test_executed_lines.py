"""The record of executed lines, which the gate reads."""

import subprocess
import sys

import pytest

from vrepro.builds.cache import Cache
from vrepro.builds.installed import identify
from vrepro.builds.resolver import added_packages
from vrepro.node.job.executed import _COVERAGE

PROGRAM = """
import multiprocessing, sys
from vrepro_backends.executed.lines import record_lines
record_lines(*sys.argv[1:])
import engine
multiprocessing.get_context("fork").Process(target=engine.run).start()
"""


@pytest.mark.slow
def test_a_forked_child_that_crashes_at_once_keeps_its_last_line(tmp_path):
    (tmp_path / "engine.py").write_text("def run():\n    return missing\n")
    record = tmp_path / "lines.txt"
    with Cache() as cache:
        library = added_packages([_COVERAGE], identify(sys.executable), {}, cache, with_dependencies=False)
        subprocess.run([sys.executable, "-c", PROGRAM, record, tmp_path, library], cwd=tmp_path, check=True)
    rows = [row.removeprefix("vllm/engine.py ") for row in record.read_text().splitlines()]
    assert set(",".join(rows).split(",")) == {"1", "2"}
