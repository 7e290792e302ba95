"""A probe that does not fit a build is untestable; one that finds a fault fails."""

import pytest

from vrepro_backends import probe
from vrepro_backends.events import UntestableError
from vrepro_backends.probe.outcome import why_untestable


def raised_by(code, module="__main__"):
    try:
        exec(code, {"__name__": module})
    except Exception as error:
        return error
    raise AssertionError(f"{code} raised nothing")


@pytest.mark.parametrize(
    "code",
    [
        "import json.gone",
        "from json import gone",
        "import json; json.gone",
        "import json; json.loads(gone=1)",
    ],
)
def test_a_name_or_parameter_that_the_probe_misses_is_untestable(code):
    assert "does not fit this build" in why_untestable(raised_by(code))


@pytest.mark.parametrize("code", ["object().hook", "len()"])
def test_the_same_error_inside_vllm_is_a_finding(code):
    assert why_untestable(raised_by(code, "vllm.model_executor.layers.mla")) is None


@pytest.mark.parametrize("code", ["assert False", "raise ValueError", "raise RuntimeError"])
def test_other_errors_are_findings(code):
    assert why_untestable(raised_by(code)) is None


def test_a_missing_stand_in_is_untestable_even_inside_vllm():
    error = raised_by("import aiter; aiter.no_such_kernel", "vllm._aiter_ops")
    assert "no stand-in for aiter.no_such_kernel" in why_untestable(error)


def test_so_is_a_refusal_that_quotes_a_missing_library_of_aiters():
    error = raised_by("""raise ValueError("needs FlyDSL (No module named 'flydsl')")""", "vllm.models.a")
    assert "no stand-in for flydsl" in why_untestable(error)


def test_any_error_while_setting_up_is_untestable_and_told_on_one_line():
    with (
        pytest.raises(UntestableError, match=r"^The probe could not make a cache: ValueError: too big$"),
        probe.setting_up("make a cache"),
    ):
        raise ValueError("too\nbig")


def test_an_unknown_miniature_names_the_known_ones():
    with pytest.raises(UntestableError, match="no miniature 'lama'; take one of deepseek"):
        probe.config("lama")


@pytest.mark.parametrize(
    ("line", "exit_code", "last_line"),
    [
        ("import json.gone", 125, "The probe does not fit this build: ModuleNotFoundError"),
        ("assert False, 'the finding'", 1, "AssertionError: the finding"),
    ],
)
def test_the_exit_code_and_last_line_survive_a_process_group(run_script, line, exit_code, last_line):
    code, lines = run_script(
        "from vrepro_backends import probe\n"
        "import torch.distributed as ranks\n"
        "ranks.init_process_group('gloo', store=ranks.HashStore(), rank=0, world_size=1)\n" + line
    )
    assert code == exit_code
    assert lines[-1].startswith(last_line)


def test_an_import_that_fails_before_the_probe_module_is_loaded_is_untestable_too(run_script):
    code, lines = run_script("import json.gone\nfrom vrepro_backends import probe")
    assert code == 125
    assert lines[-1].startswith("The probe does not fit this build")


def test_a_plain_script_that_misses_an_import_just_fails(run_script):
    assert run_script("import json.gone")[0] == 1


def test_a_python_that_drops_asserts_gives_no_verdict(run_script):
    code, lines = run_script("from vrepro_backends import probe\nassert False", PYTHONOPTIMIZE="1")
    assert code == 125
    assert "PYTHONOPTIMIZE" in lines[-1]
