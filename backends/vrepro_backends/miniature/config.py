"""Reading a model's `config.json` as plain data. The harness uses this too."""

from typing import Any

Config = dict[str, Any]

MANIFEST = "miniature.json"
REAL_FOLDER = "real"
"""Inside a shrunk miniature: the config that it was shrunk from."""
WEIGHTS_FILE, DERIVED_FILE = "model.safetensors", "derived.safetensors"
"""The tensors that transformers defines, and those that were derived from vLLM's modules."""
MODELOPT_FILE = "hf_quant_config.json"
LONGEST_CONTEXT = 131_072
EXPERT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")
DRAFT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


class UnsupportedModelError(Exception):
    """The message says what about the model keeps us from making or reading its checkpoint."""


def text_part(config: Config) -> Config:
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def flattened(text: Config) -> Config:
    """With the keys of nested sections, such as `linear_attn_config`, as `section.key`."""
    flat: Config = {}
    for key, value in text.items():
        is_section = isinstance(value, dict) and key.endswith("_config")
        if is_section and value and key not in ("quantization_config", *towers(text)):
            flat |= {f"{key}.{inner}": one for inner, one in value.items()}
        else:
            flat[key] = value
    return flat


def first_of(config: Config, *keys: str) -> int:
    """The first of these numbers that the language model sets, or 0."""
    values = (text_part(config).get(key) for key in keys)
    return next((value for value in values if isinstance(value, int) and value), 0)


def architecture(config: Config) -> str:
    return str((config.get("architectures") or [config.get("model_type")])[0])


def quantization_of(config: Config) -> Config:
    return config.get("quantization_config") or text_part(config).get("quantization_config") or {}


def towers(config: Config) -> list[str]:
    """The keys of the encoders for images and sound."""
    return [key for key in ("vision_config", "audio_config") if isinstance(config.get(key), dict)]


def overridden(config: Config, changes: Config) -> Config:
    """With `--hf-overrides` applied. As in vLLM, only a nested config is merged key by key."""
    nested = [key for key in ("text_config", *towers(config)) if key in config and key in changes]
    return config | changes | {key: config[key] | changes[key] for key in nested}


def has_mtp(config: Config) -> bool:
    """DSpark's draft layers are counted under the same key, and are no MTP layers."""
    return bool(first_of(config, *DRAFT_KEYS)) and not first_of(config, "dspark_block_size")
