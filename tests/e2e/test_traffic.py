"""The kinds of request that production sends, on real vLLM."""

import json

import pytest

from tests.e2e import dry_configs

pytestmark = pytest.mark.slow
TOOL = {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def write_adapter(folder, width, rank=8):
    folder.mkdir()
    settings = {"r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    size, stem = 2 * rank * width, "base_model.model.model.layers.0.self_attn.o_proj"
    parts = {"lora_A": ([rank, width], [0, size]), "lora_B": ([width, rank], [size, 2 * size])}
    header = {
        f"{stem}.{name}.weight": {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        for name, (shape, offsets) in parts.items()
    }
    text = json.dumps(header).encode()
    values = b"\x80\x3e" * size  # 0.25 each
    (folder / "adapter_model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + values)
    return folder


def by_step(done):
    assert done.exit_code == 0, done.failure
    return {reply["step"]: reply for reply in done.records("requests.jsonl")}


def test_chat_tools_a_schema_an_abort_and_preemptions(run):
    flags = {"max-model-len": 256, "num-gpu-blocks-override": 20, "block-size": 16}
    flags |= {"enable-auto-tool-choice": True, "tool-call-parser": "hermes"}
    flags["structured-outputs-config"] = {"backend": "xgrammar", "disable_any_whitespace": True}
    crowd = {"count": 3, "concurrency": 3, "prompt_tokens": 80, "output_tokens": 48}
    steps = [
        {"name": "chat", "requests": {"api": "chat", "output_tokens": 4}},
        {"name": "tools", "requests": {"tools": [TOOL], "output_tokens": 4}},
        {"name": "schema", "requests": {"json_schema": SCHEMA | {"additionalProperties": False}}},
        {"name": "abort", "requests": {"output_tokens": 200, "abort_after_tokens": 2}},
        {"name": "crowd", "requests": crowd, "expect": {"preemptions": {"min": 1}}},
    ]
    keys = {"name": "traffic", "model": "mini/llama", "describe": "MI355X", "flags": flags, "steps": steps}
    replies = by_step(run(keys))
    assert replies["chat"]["output_tokens"] == 4 and replies["tools"]["finished"]
    assert json.loads(replies["schema"]["text"]).keys() == {"ok"}
    assert replies["abort"]["aborted"] and replies["abort"]["output_tokens"] < 200


@pytest.mark.extended
def test_a_lora_changes_the_reply(run, tmp_path):
    flags = {"max-model-len": 256, "max-num-seqs": 4, "enable-lora": True}
    flags["lora-modules"] = f"tuned={write_adapter(tmp_path / 'adapter', 256)}"
    asked = {"seed": 1, "output_tokens": 4}
    steps = [{"name": "base", "requests": asked}, {"name": "tuned", "requests": asked | {"lora": "tuned"}}]
    keys = {"name": "lora", "model": "mini/llama", "describe": "MI355X", "flags": flags, "steps": steps}
    replies = by_step(run(keys))
    assert replies["base"]["token_ids"] != replies["tuned"]["token_ids"]


@pytest.mark.extended
def test_a_pooling_model_is_asked_and_its_work_is_counted(run, tmp_path):
    model = dry_configs.write(tmp_path / "model", dry_configs.shallow(dry_configs.LLAMA_8B, 1))
    steps = [{"name": "embed", "requests": {"api": "pooling", "prompt_tokens": 50}}]
    keys = {"name": "pooling", "model": model, "flags": {"runner": "pooling"}, "steps": steps}
    done = run(keys, "--profile=dry")
    assert by_step(done)["embed"]["prompt_tokens"] == 50
    assert done.result["metrics"]["work"].keys() == {"prefill"}


@pytest.mark.extended
def test_whisper_transcribes_with_the_hubs_headers(run):
    steps = [{"name": "hear", "requests": {"api": "transcriptions", "audio_seconds": 2, "output_tokens": 4}}]
    keys = {"name": "audio", "model": "openai/whisper-tiny", "packages": ["soundfile", "av"], "steps": steps}
    done = run(keys, "--profile=dry")
    assert by_step(done)["hear"]["finished"]
    assert "The checkpoint's own names" in " ".join(done.result["deviations"])
