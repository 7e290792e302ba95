import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.backends.paths import MINIATURES, ROOT
from vrepro_backends.emulation import miniatures
from vrepro_backends.emulation.blame import explain
from vrepro_backends.events import UntestableError
from vrepro_backends.miniature.__main__ import main
from vrepro_backends.miniature.config import DERIVED_FILE, MANIFEST, WEIGHTS_FILE

SIZES = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 1}


@pytest.fixture
def generate(monkeypatch):
    def generate(source, dest, *options):
        monkeypatch.setattr(sys, "argv", ["miniature", str(source), str(dest), *options])
        main()
        return load_file(dest / "model.safetensors")

    return generate


def test_the_seed_alone_decides_the_weights(generate, tmp_path):
    first, again = (generate(MINIATURES / "glm", tmp_path / name) for name in ("first", "again"))
    other = generate(MINIATURES / "glm", tmp_path / "other", "--seed", "1")
    assert all(torch.equal(first[name], again[name]) for name in first)
    assert not any(torch.equal(first[name], other[name]) for name in first)


def test_transformers_loads_every_tensor_and_the_tokenizer(generate, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    generate(MINIATURES / "glm-dsa", tmp_path)
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())

    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path), "Grüße,\n  world"
    assert len(tokenizer.encode(text)) == len(text.encode())
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert len(tokenizer) == 512


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "cannot read"),
        ([], "no mapping"),
        (SIZES | {"model_type": "llama", "vocab_size": 100}, "at least 258"),
        (SIZES | {"model_type": "llama", "hidden_size": 65536}, "over the limit"),
        (
            SIZES | {"model_type": "llama", "quantization_config": {"quant_method": "hqq"}},
            "quantization 'hqq'",
        ),
        ({"architectures": ["LlamaForCausalLM"], "vocab_size": 512}, "lacks 'hidden_size'"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(generate, tmp_path, capsys, config, message):
    if config is not None:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match="2"):
        generate(tmp_path, tmp_path / "model")
    assert message in capsys.readouterr().err
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
def test_tensors_derived_from_vllm_are_those_that_transformers_publishes(generate, tmp_path):
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json.loads((MINIATURES / "glm-dsa" / "config.json").read_text()) | {
        "quantization_config": blocks
    }
    config |= {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
    config |= {"moe_intermediate_size": 128, "intermediate_size": 256, "q_lora_rank": 128}
    config = {key: value for key, value in config.items() if "index" not in key and "layer_types" not in key}
    (tmp_path / "config.json").write_text(json.dumps(config))
    published = generate(tmp_path, folder := tmp_path / "model")
    (folder / WEIGHTS_FILE).unlink()
    subprocess.run([sys.executable, "-m", "vrepro_backends.miniature.derive", folder], check=True)
    derived = load_file(folder / DERIVED_FILE)
    assert {name: one.shape for name, one in derived.items()} == {
        name: one.shape for name, one in published.items()
    }


def test_the_loaders_error_about_a_derived_tensor_is_not_the_builds(tmp_path):
    save_file({"derived": torch.ones(1)}, tmp_path / DERIVED_FILE)
    loader = SimpleNamespace(get_all_weights=lambda: iter([("published", None), ("derived", None)]))

    def load(loader, rejected, settings):
        for name, _ in loader.get_all_weights():
            if name == rejected:
                raise ValueError(name)

    settings = SimpleNamespace(model=str(tmp_path), runner_type="generate")
    for name, kind in (("published", ValueError), ("derived", UntestableError)):
        with pytest.raises(kind):
            miniatures.loading(load, loader, name, settings)


def test_a_token_id_that_the_config_leaves_to_its_default_fits_the_vocabulary(generate, tmp_path):
    generate(ROOT / "examples/reports/glm-5.3-flash", tmp_path, "--shrink", "8", "1")
    assert json.loads((tmp_path / "config.json").read_text())["text_config"]["pad_token_id"] < 512


def test_a_towers_renaming_leaves_the_language_model_alone(generate, tmp_path):
    text = SIZES | {"model_type": "deepseek_v3", "intermediate_size": 64, "num_attention_heads": 2}
    config = {"model_type": "kimi_k25", "text_config": text, "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "language_model.model.layers.0.input_layernorm.weight" in generate(tmp_path, tmp_path / "model")
    assert (tmp_path / "model/preprocessor_config.json").is_file()
    assert "image processor are made up" in (tmp_path / "model" / MANIFEST).read_text()


@pytest.mark.parametrize("is_miniature", [True, False])
def test_a_missing_processor_is_only_excused_in_a_miniature(generate, tmp_path, is_miniature):
    from vllm.transformers_utils.processor import get_image_processor

    generate(MINIATURES / "llama", tmp_path)
    if not is_miniature:
        (tmp_path / MANIFEST).unlink()
    with pytest.raises(OSError, match="image processor") as caught:
        get_image_processor(str(tmp_path))
    assert bool(explain(caught.value)) == is_miniature
