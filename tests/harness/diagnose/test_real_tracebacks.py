"""What this Python really prints, as a run reads it."""

import subprocess
import sys

import pytest

from vrepro.diagnose import diagnose_bytes
from vrepro.records import Failure
from vrepro.steps.failures import FailedError


@pytest.fixture
def failure_of(tmp_path):
    def failure_of(source, *arguments, file="probe.py"):
        (path := tmp_path / file).parent.mkdir(exist_ok=True)
        path.write_text(source)
        log = subprocess.run([sys.executable, path, *arguments], capture_output=True).stderr
        return Failure.of(FailedError(diagnose_bytes(log, failed=True).cause).cause, "s")

    return failure_of


TASKS = """
import asyncio
async def serve(): raise ValueError("no slot")
async def main():
    async with asyncio.TaskGroup() as group: group.create_task(serve())
asyncio.run(main())
"""


@pytest.mark.parametrize(
    "source",
    [
        TASKS,
        "raise ExceptionGroup('all', [ValueError('no slot'), KeyError('k')])",
        "raise ExceptionGroup('all', [ExceptionGroup('some', [ValueError('no slot')]), KeyError('k')])",
    ],
    ids=["tasks", "flat", "nested"],
)
def test_an_exception_group_is_titled_by_its_first_member(failure_of, source):
    assert failure_of(source).title.removesuffix(" (in serve)") == "ValueError: no slot"


START = "import sys\ndef check(ok):\n    assert ok\ndef main(case):\n"


@pytest.mark.parametrize(
    ("body", "file"),
    [
        ("assert case != 1\nassert case != 2", "probe.py"),
        ("assert case != 1, 'wrong'\nassert case != 2, 'wrong'", "vllm/layer.py"),
        ("[0][case == 1]\n[1][case == 2]", "vllm/layer.py"),
        ("assert (\n case != 1\n)\nassert (\n case != 2\n)", "vllm/layer.py"),
        ("ok = case != 1\nassert ok\nok = case != 2\nassert ok", "probe.py"),
        ("check(case != 1)\ncheck(case != 2)", "probe.py"),
    ],
)
def test_two_lines_of_one_function_are_two_failures_wherever_they_move(failure_of, body, file):
    def signature(case, above=""):
        lines = "".join(f"    {line}\n" for line in (above + body).splitlines())
        return failure_of(f"{START}{lines}main(int(sys.argv[1]))", case, file=file).signature

    assert signature("1") != signature("2") == signature("2", above="# Why.\nsize = 3\n")
