import os
import subprocess
import sys

SHARING = "import sys; from vrepro_backends import bytecode; bytecode.share_through(sys.argv[1]); "
COUNTING = "seen = []; sys.addaudithook(lambda event, args: event == 'compile' and seen.append(args[1])); "


def run_in(tree, source, shared):
    """What the module computes, which file its function names, and whether it was compiled."""
    tree.mkdir()
    (tree / "layer.py").write_text(source)
    report = "import layer; print(layer.f(), layer.f.__code__.co_filename, layer.__file__ in seen)"
    command = [sys.executable, "-c", SHARING + COUNTING + report, shared]
    return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tree)}, text=True).split()


def test_equal_sources_are_compiled_once_and_keep_their_own_paths(tmp_path):
    shared, one, two = tmp_path / "shared", "def f(): return 1", "def f(): return 2"
    assert run_in(tmp_path / "a", one, shared) == ["1", f"{tmp_path}/a/layer.py", "True"]
    assert run_in(tmp_path / "b", one, shared) == ["1", f"{tmp_path}/b/layer.py", "False"]
    assert run_in(tmp_path / "c", two, shared) == ["2", f"{tmp_path}/c/layer.py", "True"]
    for file in shared.iterdir():
        file.write_bytes(file.read_bytes()[:20])
    assert run_in(tmp_path / "d", one, shared) == ["1", f"{tmp_path}/d/layer.py", "True"]
