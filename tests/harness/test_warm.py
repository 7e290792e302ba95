"""Warm starts, with modules of the standard library in the place of torch."""

import os
import secrets
import sys

import psutil
import pytest

from tests.support.command import still_alive, wait_until
from vrepro.node.server.warm import WarmStarts
from vrepro.process.tree import ProcessTree

pytestmark = pytest.mark.slow

# zoneinfo reads PYTHONTZPATH as it is imported.
MODULES = ("xml.dom.minidom", "zoneinfo", "tempfile", "random", "unittest.mock")


class Search:
    def __init__(self, folder):
        self.folder = folder
        self.warm = WarmStarts(secrets.token_hex(8), folder, MODULES)

    def start(self, source, arguments=None, *, cold=False, **variables):
        (self.folder / "main.py").write_text(source)
        command = [sys.executable, *(arguments or ["-P", str(self.folder / "main.py"), "an argument"])]
        self.output, env = bytearray(), os.environ | variables
        if cold:
            return ProcessTree(command, self.output.extend, env=env, cwd=self.folder)
        return self.warm.start(command, self.output.extend, env, self.folder)

    def run(self, *arguments, **options):
        with self.start(*arguments, **options) as tree:
            code = tree.wait(60)
        return code, self.output.decode()

    def parent(self, **variables):
        with self.start("import time; time.sleep(60)", **variables) as tree:
            parent = psutil.Process(tree.pid).parent().parent()
            # Tests end this process, so it must be the one that they started.
            assert "vrepro_backends.warm.parent" in parent.cmdline()
            return parent


@pytest.fixture
def search(tmp_path):
    search = Search(tmp_path)
    parent = search.parent()
    yield search
    parent.kill()


@pytest.mark.parametrize(
    "source",
    [
        "import os, sys; print(__name__, __file__, sys.argv, sys.path, "
        "os.getcwd(), sorted(os.environ.items()))",
        "import xml; print(xml.dom)",
        "import sys, xml.dom.minidom as m; print(m.parseString('<a/>').toxml(), 'zoneinfo' in sys.modules)",
        "import unittest; print(unittest.main, hasattr(unittest, 'mock'), unittest.__spec__.origin)",
        "import atexit, sys; atexit.register(print, 'last'); sys.exit(125)",
        "import os; os.killpg(0, 9)",
        "import os; os.setsid(); print(os.listdir('/proc/self/fd'))",
        "import multiprocessing as m\n"
        "if __name__ == '__main__': m.get_context('spawn').Process().start()\nprint(__name__)",
        "def broken(:",
    ],
)
def test_a_program_does_what_it_does_from_cold(search, source):
    assert search.run(source) == search.run(source, cold=True)


def test_a_module_runs_as_from_cold(search):
    source, arguments = "import sys; print(sys.argv, sys.path, __spec__.name); 1 / 0", ["-m", "main", "-x"]
    assert search.run(source, arguments) == search.run(source, arguments, cold=True)


def test_the_modules_are_not_imported_again(search):
    source = (
        "import sys; sys.addaudithook(lambda event, _: event == 'exec' and print('ran')); import zoneinfo"
    )
    assert search.run(source) == (0, "")
    assert "ran" in search.run(source, cold=True)[1]


def test_nothing_passes_from_one_program_to_the_next(search, tmp_path):
    source = """\
import os, random, tempfile, zoneinfo
print(hasattr(zoneinfo, 'mark'), os.environ.get('MARK'), tempfile.gettempdir(), random.random())
zoneinfo.mark = os.environ['MARK'] = 'set'
"""
    (tmp_path / "other").mkdir()
    first, second = (search.run(source, TMPDIR=str(to))[1].split() for to in (tmp_path, tmp_path / "other"))
    assert first[:3] == ["False", "None", str(tmp_path)]
    assert second[:3] == ["False", "None", str(tmp_path / "other")]
    assert first[3] != second[3]


def test_a_variable_that_a_library_may_read_gets_its_own_parent(search):
    assert search.parent(VLLM_ROCM_USE_AITER="1") == search.parent()
    assert search.run("import zoneinfo; print(zoneinfo.TZPATH)", PYTHONTZPATH="/x") == (0, "('/x',)\n")
    (other := search.parent(PYTHONTZPATH="/x")).kill()
    assert other != search.parent()


def test_a_program_that_sets_a_variable_before_the_import_is_refused(search):
    assert search.run("import os, zoneinfo; os.environ['PYTHONTZPATH'] = '/x'") == (0, "")
    assert not search.warm.refusal()
    assert search.run("import os; os.environ['PYTHONTZPATH'] = '/x'; import zoneinfo; print('on')") == (1, "")
    assert "PYTHONTZPATH" in str(search.warm.refusal())


def test_a_folder_that_holds_one_of_the_modules_starts_cold(search, tmp_path):
    (tmp_path / "zoneinfo.py").write_text("")
    assert search.start("", PYTHONPATH=str(tmp_path)) is None


def test_a_parent_that_cannot_import_leaves_the_start_cold(tmp_path):
    search = Search(tmp_path)
    search.warm.modules = ["no_such_module"]
    assert search.start("") is None
    assert not search.warm.was_used


def test_all_that_a_program_started_ends_with_it(search):
    with search.start("import os, time; os.fork() and os._exit(3); os.setsid(); time.sleep(600)") as tree:
        assert tree.wait(60) == 3
        left = wait_until(search.warm.processes, 10)
    assert not still_alive(left)
