"""A script ends as under plain Python, except where that would hide a failure."""

import os
import subprocess
import sys

import pytest

from vrepro.paths import BACKENDS_PACKAGE

BUILD = "import sys\ndef leave(code): sys.exit(code)\ndef call(what): what()\ndef idle(): raise OSError\n"
BUILD += "import os\ndef vanish(code): os._exit(code)\n"
THREAD = "thread = threading.Thread(target={})\nthread.start()\n"


def ends(folder, source, runner=("-m", "vrepro_backends.script")):
    (folder / "build").mkdir(exist_ok=True)
    (folder / "build/vllm.py").write_text(BUILD)
    (folder / "probe.py").write_text(f"import sys, threading, vllm\ndef check(): assert 1 == 2\n{source}\n")
    env = os.environ | {"PYTHONPATH": f"{folder}/build:{BACKENDS_PACKAGE.parent}"}
    command = [sys.executable, "-P", *runner, folder / "probe.py", "--size", "3"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False, timeout=60)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("vllm.leave(0)\ncheck()", "the build exited with code 0"),
        ("vllm.vanish(0)", "the build exited with code 0"),
        ("vllm.leave(None)", "the build exited with code 0"),
        (THREAD.format("check"), "AssertionError"),
        (THREAD.format("lambda: vllm.idle()") + "threading.Event().wait()", "OSError"),
    ],
)
def test_a_failure_that_python_hides_fails(tmp_path, source, said):
    code, _, errors = ends(tmp_path, source)
    assert code == 1 and said in errors.splitlines()[-1]


@pytest.mark.parametrize(
    "source",
    [
        "print(__name__, __file__, __spec__, sys.argv, sys.path)",
        "check()",
        "def broken(:",
        "sys.exit(0)",
        "vllm.leave(3)",
        "vllm.vanish(3)",
        "import os; os._exit(0)",
        "import os; print(os.wait()[1]) if os.fork() else vllm.vanish(0)",
        "vllm.call(lambda: sys.exit(0))",
        THREAD.format("vllm.idle"),
        "from multiprocessing import get_context\ndef work(): print(7)\nif __name__ == '__main__':\n"
        "    child = get_context('spawn').Process(target=work); child.start(); child.join()",
    ],
)
def test_all_else_is_as_under_plain_python(tmp_path, source):
    assert ends(tmp_path, source) == ends(tmp_path, source, runner=())
