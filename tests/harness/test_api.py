"""The Python API's arguments, and the command line's agreement with it. tests/e2e/test_api.py runs it."""

import inspect
import io

import pytest
import typer

import vrepro
from tests.support.command import vrepro as command
from vrepro.cli import app
from vrepro.process.ports import free_ports

RUNS_THINGS = ("run", "compare", "sweep", "bisect", "matrix", "minimize")


def test_every_public_name_loads():
    assert all(getattr(vrepro, name).__name__ == name for name in vrepro.__all__)
    assert not hasattr(vrepro, "plan_run")


@pytest.mark.parametrize("name", RUNS_THINGS)
def test_a_command_takes_every_option_and_has_its_functions_defaults(name):
    given = {
        parameter.name: parameter.default for parameter in typer.main.get_command(app).commands[name].params
    }
    assert set(vrepro.Options.__annotations__) - set(given) <= {"build", "backend"}
    for key, parameter in inspect.signature(getattr(vrepro, name)).parameters.items():
        if key in given and parameter.default not in (parameter.empty, ()):
            assert given[key] == parameter.default, key


@pytest.mark.parametrize("name", ["run", "sweep", "python"])
def test_help_shows_no_python_types(name):
    done = command(name, "--help")
    assert "--patch FILE" in done.stdout and "list[" not in done.stdout


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: vrepro.run("glm-boot", profil="mini"), "did you mean 'profile'"),
        (lambda: vrepro.run("glm-boot", repeat=0), "argument repeat"),
        (lambda: vrepro.run("glm-boot", patches="one.patch"), "argument patches"),
        (lambda: vrepro.run("glm-bot"), "did you mean 'glm-boot'"),
        (lambda: vrepro.bisect("glm-boot", good="0.30.0"), "argument bad"),
        (
            lambda: vrepro.bisect("glm-boot", good="0.30.0", bad="0.31.0", hold_tests=True),
            "needs a pytest step",
        ),
        (lambda: vrepro.compare("glm-boot", build="0.30.0"), "'before' and 'after'"),
        (lambda: vrepro.matrix("glm-boot", vary={"backend": "upstream"}), "argument vary"),
        (lambda: vrepro.minimize("glm-boot", max_time="soon"), "no duration"),
        (lambda: vrepro.explain("no-such.log"), "cannot read it"),
        (lambda: vrepro.explain(io.StringIO("text")), "'rb'"),
    ],
)
def test_a_wrong_argument_is_an_input_error(call, words, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(vrepro.InputError, match=words):
        call()


def test_a_run_returns_its_record_and_prints_nothing(tmp_path, capfd):
    result = vrepro.run("glm-boot", results=tmp_path, address=f"http://127.0.0.1:{free_ports(1)[0]}")
    assert (result.verdict, result.failure.origin) == ("untestable", "cluster")
    assert (tmp_path / result.id / "result.json").exists() and capfd.readouterr() == ("", "")
