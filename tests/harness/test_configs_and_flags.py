import json

import pytest

from tests.support.command import vrepro
from vrepro.errors import InputError
from vrepro.runs.plan import plan_run, refuse_one_config_for_several
from vrepro.scenario import load_scenario, parse_scenario
from vrepro.syntax.flags import to_arguments, whole_number, world_size


class Embedded:
    is_embedded = True


@pytest.fixture
def configs(tmp_path):
    for name in ("moonshotai--Kimi-K2-Instruct", "deepseek-ai--deepseek-r1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps({"model_type": name}))
    return tmp_path


def plans(*names, **options):
    return [plan_run(load_scenario(name), Embedded(), profile="dry", **options) for name in names]


def test_each_model_takes_its_own_config_from_a_folder(configs):
    found = plans("kimi-k2", "deepseek-r1", "glm-5", hf_config=configs)
    refuse_one_config_for_several(found)
    own = [str(configs / name) for name in ("moonshotai--Kimi-K2-Instruct", "deepseek-ai--deepseek-r1")]
    assert [plan.scenario.hf_config for plan in found] == [*own, None]


def test_a_miniature_takes_the_config_of_the_model_that_it_stands_for(configs):
    file = parse_scenario("{name: s, model: deepseek-ai/DeepSeek-R1, profiles: {mini: {model: mini/auto}}}")
    plan = plan_run(file, Embedded(), profile="mini", hf_config=configs)
    assert plan.scenario.hf_config == str(configs / "deepseek-ai--deepseek-r1")


def test_one_config_serves_one_model_only(configs):
    one = configs / "deepseek-ai--deepseek-r1"
    for given in ({"hf_config": one}, {"hf_config": "a/b"}, {"settings": [f"hf_config={one}"]}):
        refuse_one_config_for_several(plans("deepseek-r1", "deepseek-gsm8k", **given))
        with pytest.raises(InputError, match="one config was given for 2 models"):
            refuse_one_config_for_several(plans("kimi-k2", "deepseek-r1", **given))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [("sweep", "kimi-k2", "glm-5"), ("matrix", "glm-5", "--vary=model=a/b,c/d")]
)
def test_a_search_refuses_one_config_for_several_models(command, configs):
    one = configs / "deepseek-ai--deepseek-r1"
    done = vrepro(*command, "--profile=dry", "--hf-config", one, "--results", configs / "results")
    assert done.returncode == 2 and "one config was given for 2 models" in done.stderr


def flags_of(text):
    return parse_scenario(f"{{name: s, model: a/b, {text}}}").resolve().flags


def test_aliases_and_abbreviations_are_the_flags_that_vllm_takes_them_for():
    flags = flags_of("flags: {pcp: 2, tensor-parallel: 4, tokenizer: t}")
    assert to_arguments(flags)[::2] == [
        "--prefill-context-parallel-size",
        "--tensor-parallel-size",
        "--tokenizer",
    ]
    assert world_size(flags) == 8
    assert flags_of("flags: {tensor-parallel: 8, tensor_parallel_size: 2}") == {"tensor-parallel-size": 2}


@pytest.mark.parametrize(
    ("text", "number"), [("128K", 131072), ("128k", 128000), ("1.5m", 1_500_000), (7, 7), ("auto", None)]
)
def test_sizes(text, number):
    assert whole_number(text) == number
