"""A miniature keeps what a recipe is about, or says that it does not. Its own limits fail no build."""

import json

import pytest

from tests.e2e import dry_configs as configs
from tests.support.command import vrepro
from vrepro.errors import EmulationError
from vrepro.importer import import_paste
from vrepro.importer.miniature import mini_profile_notes, with_mini_profile
from vrepro.node.models.served import served_model
from vrepro.node.server.events import apply_events
from vrepro.paths import shipped_scenarios
from vrepro.records import BuildRecord, Evidence
from vrepro.scenario import load_scenario, parse_scenario
from vrepro.scenario.deviations import deviations
from vrepro.scenario.files import miniature_folder
from vrepro.scenario.miniature import derivation_options, fitted, generator_options, misfits
from vrepro_backends.miniature.config import UnsupportedModelError
from vrepro_backends.miniature.shrink import shrink

MTP = {"method": "mtp", "num_speculative_tokens": 1}
RECIPE = (
    "vllm serve deepseek-ai/DeepSeek-R1 -tp 8 --enable-expert-parallel --quantization fp8 "
    f"--max-model-len 160k --speculative-config '{json.dumps(MTP)}'"
)


def shipped_config(model):
    return json.loads((miniature_folder(model) / "config.json").read_text())


def imported(miniature):
    document = with_mini_profile(import_paste(RECIPE.encode()).scenario, miniature)
    file = parse_scenario(json.dumps(document))
    return file.resolve(), file.resolve("mini"), " ".join(mini_profile_notes(document))


def scenario(**keys):
    return parse_scenario(json.dumps({"name": "s", "model": "mini/auto"} | keys)).resolve()


def test_shrinking_keeps_what_decides_the_code_path():
    config, notes = shrink(configs.DEEPSEEK_R1, 8, 1)
    kept = ("architectures", "quantization_config", "num_nextn_predict_layers", "n_group", "topk_group")
    kept += ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "num_experts_per_tok")
    assert {key: config[key] for key in kept} == {key: configs.DEEPSEEK_R1[key] for key in kept}
    assert (config["num_hidden_layers"], config["first_k_dense_replace"]) == (2, 1)
    assert config["num_attention_heads"] == 16
    assert "layers 0, 3 of the model's 61" in notes[0] and "n_routed_experts 32 for 256" in notes[1]


def test_one_layer_of_each_kind_stays_with_its_exceptions_to_quantization():
    exceptions = {"quant_method": "fp8", "ignored_layers": ["model.layers.1.mlp", "model.layers.3.mlp"]}
    real = configs.LLAMA_8B | {"layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 8}
    config, _ = shrink(real | {"quantization_config": exceptions})
    assert config["layer_types"] == ["sliding_attention", "full_attention"]
    assert config["quantization_config"]["ignored_layers"] == ["model.layers.1.mlp"]


def test_heads_keep_their_size_without_a_key_that_the_model_may_not_read():
    real = {key: value for key, value in configs.LLAMA_8B.items() if key != "head_dim"}
    config, _ = shrink(real, 8, 1)
    assert (config["hidden_size"], config["num_attention_heads"], "head_dim" in config) == (512, 4, False)


def test_nested_sections_shrink_with_the_keys_that_they_depend_on():
    sparse = {"sparse_num_index_heads": 8, "sparse_attention_freq": [0] * 3 + [1] * 29}
    linear = {"num_heads": 32, "kda_layers": [1, 2, 3], "full_attn_layers": list(range(4, 33))}
    config, _ = shrink(
        configs.LLAMA_8B | {"sparse_attention_config": sparse, "linear_attn_config": linear}, 8, 2
    )
    assert config["num_key_value_heads"] == 2
    assert config["sparse_attention_config"] == {"sparse_num_index_heads": 2, "sparse_attention_freq": [0, 1]}
    assert config["linear_attn_config"] == {"num_heads": 8, "kda_layers": [1], "full_attn_layers": [2]}


def test_a_matrix_keeps_whole_groups_of_four_bit_integers():
    assert (
        shrink(configs.QWEN3_30B | {"quantization_config": configs.GPTQ}, 8, 1)[0]["moe_intermediate_size"]
        == 128
    )


def test_only_a_draft_in_the_models_own_checkpoint_is_derived():
    assert derivation_options(scenario(flags={"speculative-config": MTP})) == [
        "--speculation",
        json.dumps(MTP),
    ]
    assert derivation_options(scenario(flags={"speculative-config": {"method": "ngram"}})) == []


def test_a_checkpoint_of_whole_blocks_stays_one():
    real = configs.DEEPSEEK_R1 | {"moe_intermediate_size": 1536}
    (one, notes), (two, notes_of_two) = shrink(real, 8, 1), shrink(real, 8, 2)
    assert (one["moe_intermediate_size"], two["moe_intermediate_size"]) == (256, 384)
    assert "split blocks of scales along moe_intermediate_size" in notes[2]
    assert "split blocks" not in " ".join(notes_of_two)


def test_heads_that_do_not_split_are_left_to_a_dry_run():
    with pytest.raises(UnsupportedModelError, match="does not split over 3 ranks; --profile dry"):
        shrink(configs.LLAMA_8B, 3, 1)


def test_auto_keeps_a_recipes_mtp_parallelism_and_quantization():
    _, mini, notes = imported("auto")
    served, changes = fitted(mini)
    assert served.hf_config == "deepseek-ai/DeepSeek-R1"
    flags = served.flags
    assert (flags["speculative-config"], flags["quantization"]) == (MTP, "fp8")
    assert (flags["tensor-parallel-size"], flags["enable-expert-parallel"]) == (2, True)
    assert generator_options(served)[-3:] == ["--shrink", "8", "2"]
    assert "max-model-len" not in flags
    assert len(changes) == 2 and all(change in notes for change in changes)


@pytest.mark.parametrize("flag", ["speculative-config", "tensor-parallel-size", "quantization"])
def test_what_a_shipped_miniature_drops_is_in_the_notes_and_the_deviations(flag):
    reported, mini, notes = imported("llama")
    assert flag not in mini.flags
    assert f"leaves out --{flag}" in notes
    assert any(flag in sentence for sentence in deviations(reported, mini))


def test_another_architecture_is_named(tmp_path):
    reported, mini, notes = imported("llama")
    assert "DeepSeek-R1 has another architecture" in notes
    mini = mini.model_copy(update={"hf_config": configs.write(tmp_path, configs.DEEPSEEK_R1)})
    said = " ".join(deviations(reported, mini))
    assert "another architecture than the model's DeepseekV3ForCausalLM" in said
    assert "no quantization, no MTP layer, no experts" in said


def test_an_import_asks_nothing_of_a_shipped_miniature_that_it_lacks():
    _, mini, _ = imported("llama")
    assert mini.flags["max-model-len"] == 8192
    assert "enable-expert-parallel" not in mini.flags


@pytest.mark.slow
def test_the_command_prints_the_notes():
    done = vrepro("import", "-", "--mini", "auto", stdin=RECIPE)
    assert "--tensor-parallel-size was 2 for 8" in done.stderr
    assert parse_scenario(done.stdout).resolve("mini").model == "mini/auto"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"flags": {"max-model-len": 32768}}, "takes 8,192 tokens"),
        ({"flags": {"enable-expert-parallel": True}}, "has no experts"),
        ({"flags": {"speculative-config": MTP}}, "has no MTP layer"),
        ({"flags": {"tensor-parallel-size": 8}}, "has 4 heads"),
        ({"steps": [{"requests": {"prompt_tokens": 9000}}]}, "fewer than the step"),
        ({"steps": [{"requests": {"prompt": "word " * 2000}}]}, "a token of each byte"),
        ({"flags": {"max-model-len": 2048}, "steps": [{"eval": "gsm8k"}]}, "a token of each byte"),
        ({"steps": [{"requests": {"images": 1}}]}, "takes no images"),
    ],
)
def test_what_only_the_miniature_lacks_is_untestable(keys, message):
    with pytest.raises(EmulationError, match=message):
        served_model(scenario(model="mini/llama", **keys), None, None, stands_in=True)


@pytest.mark.parametrize(
    "keys",
    [
        {"flags": {"max-model-len": 32768, "hf-overrides": {"max_position_embeddings": 32768}}},
        {"flags": {"tensor-parallel-size": 8, "hf-overrides": '{"num_attention_heads": 8}'}},
        {"flags": {"max-model-len": 32768}, "env": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": 1}},
    ],
)
def test_a_scenario_may_lift_a_miniatures_limit(keys):
    assert not misfits(scenario(model="mini/llama", **keys), shipped_config("mini/llama"), counts_bytes=True)


def test_every_shipped_profile_fits_its_miniature():
    files = [load_scenario(str(path)) for path in shipped_scenarios().glob("*.yaml")]
    profiles = [file.resolve(profile) for file in files for profile in file.profiles]
    served = [one for one in profiles if miniature_folder(one.model)]
    assert len(served) > 5
    for one in served:
        assert not misfits(one, shipped_config(one.model), counts_bytes=False), one.name


def test_what_the_real_model_lacks_too_is_no_excuse():
    asked = scenario(flags={"enable-expert-parallel": True})
    assert "experts" in misfits(asked, configs.LLAMA_8B, counts_bytes=False)
    assert not misfits(asked, configs.DEEPSEEK_R1, counts_bytes=False)


def test_expectations_of_the_real_model_are_dropped_aloud():
    keys = {"name": "s", "model": "org/m", "steps": [{"eval": "gsm8k"}], "expect": {"accuracy": {"min": 0.9}}}
    file = parse_scenario(json.dumps(keys | {"profiles": {"mini": {"model": "mini/auto"}}}))
    assert file.resolve("mini").expect.accuracy is None
    assert "were not judged: accuracy." in " ".join(deviations(file.resolve(), file.resolve("mini")))


def test_a_users_own_miniature_gets_weights_and_keeps_its_sizes(tmp_path):
    folder = configs.write(tmp_path / "mini" / "mine", configs.LLAMA_8B)
    (tmp_path / "s.yaml").write_text("{name: s, model: mini/mine}")
    own = load_scenario(str(tmp_path / "s.yaml")).resolve()
    assert (own.model, own.hf_config) == ("mini/auto", folder)
    assert "--shrink" not in generator_options(own)


def test_the_digest_of_our_fixtures_follows_the_weights_and_the_forced_variables(tmp_path):
    def fixtures(weights, **variables):
        (tmp_path / "events").write_text(json.dumps({"event": "environment", "variables": variables}) + "\n")
        evidence = Evidence(build=BuildRecord(spec="0.35.0"), fixtures=weights)
        apply_events(tmp_path / "events", evidence)
        return evidence.fixtures

    assert fixtures(None) is None
    assert fixtures("a", VLLM_A="0") == fixtures("a", VLLM_A="0", OMP_WAIT_POLICY="PASSIVE")
    assert len({fixtures("a", VLLM_A="0"), fixtures("b", VLLM_A="0"), fixtures("a", VLLM_A="1")}) == 3
