"""The files that travel with a script."""

import pytest

from tests.support.command import vrepro
from vrepro.errors import InputError
from vrepro.scenario import parse_scenario
from vrepro.scenario.files import gather_inputs


def gathered(folder, source, more=""):
    (folder / "data").mkdir(exist_ok=True)
    for name in ("shapes.json", "data/case-1.npy", "data/other.bin", "notes.txt"):
        (folder / name).write_text("")
    (folder / "probe.py").write_text(source)
    scenario = parse_scenario(f"{{name: a, steps: [{{script: {{path: probe.py, {more}}}}}]}}", folder=folder)
    return {str(path.relative_to(folder)) for path in gather_inputs(scenario.resolve())[1].values()} - {
        "probe.py"
    }


@pytest.mark.parametrize(
    ("source", "more", "files"),
    [
        ("open('shapes.json')", "", {"shapes.json"}),
        ("Path(__file__).parent / 'data' / f'case-{n}.npy'", "", {"data/case-1.npy"}),
        ("", "args: [--shapes=shapes.json]", {"shapes.json"}),
        ("", "files: data", {"data/case-1.npy", "data/other.bin"}),
        ("print('data')", "", set()),
    ],
)
def test_what_a_script_names_or_declares(tmp_path, source, more, files):
    assert gathered(tmp_path, source, more) == files


@pytest.mark.parametrize("pattern", ["missing", "../other", "/etc"])
def test_declared_files_must_lie_below_the_script(tmp_path, pattern):
    with pytest.raises(InputError, match="below the script's folder"):
        gathered(tmp_path, "", f"files: {pattern}")


@pytest.mark.parametrize("command", ["check", "run"])
def test_a_folder_named_like_a_script_is_bad_input(tmp_path, command):
    (tmp_path / "x.py").mkdir()
    (tmp_path / "a.yaml").write_text("{name: a, steps: [{script: x.py}]}")
    done = vrepro(command, "a.yaml", cwd=tmp_path)
    assert done.returncode == 2 and "x.py" in done.stderr and "Traceback" not in done.stderr


def test_an_unreadable_script_is_bad_input(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr("pathlib.Path.read_bytes", refuse)
    with pytest.raises(InputError, match=r"cannot read .*probe.py: Permission denied"):
        gathered(tmp_path, "")
