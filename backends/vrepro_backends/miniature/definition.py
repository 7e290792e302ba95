"""A model as transformers defines it. No remote code is run."""

import contextlib
import copy
import re
import sys
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

from .config import Config, UnsupportedModelError, architecture, text_part


class UndefinedModelError(UnsupportedModelError):
    """transformers cannot say which tensors the model's checkpoint has. vLLM's own modules still may."""


def _model_type(config: Config) -> str:
    """Some models have a type of their own but another's architecture, as Kimi-K2 has DeepSeek-V3's."""
    if config.get("model_type") in transformers.CONFIG_MAPPING:
        return config["model_type"]
    if known := getattr(transformers, architecture(config), None):
        return known.config_class.model_type
    raise UndefinedModelError(f"transformers {transformers.__version__} lacks {architecture(config)}")


def parsed(config: Config) -> Any:
    """transformers' config object, for weights that are not quantized."""
    plain = copy.deepcopy(config)
    for section in (plain, text_part(plain)):
        for key in ("quantization_config", "auto_map"):
            section.pop(key, None)
    kind = _model_type(plain)
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(plain | {"model_type": kind})
    except Exception as error:  # Its validators raise classes of their own.
        raise UnsupportedModelError(f"transformers refuses the config: {error}") from error


def _with_head(base: Any) -> Any:
    """For a language model that transformers has only as part of a multimodal one."""

    class WithHead(base.__mro__[1]):
        config_class = base.config_class

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.model = base(config)
            self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        def forward(self, **inputs: Any) -> tuple[torch.Tensor]:
            return (self.lm_head(self.model(**inputs)[0]),)

    WithHead.__module__ = base.__module__  # transformers reads that file to learn what the model supports
    return WithHead


def model_class(config: Any) -> Any:
    for name in config.architectures or ():
        if known := getattr(transformers, name, None):
            return known
    for models in (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if type(config) in models:
            return models[type(config)]
    if type(config) in modeling_auto.MODEL_MAPPING:
        return _with_head(modeling_auto.MODEL_MAPPING[type(config)])
    raise UndefinedModelError(f"transformers {transformers.__version__} has no model for {config.model_type}")


def skeleton(config: Config) -> Any:
    """The model with no memory behind its tensors."""
    settings = parsed(config)
    kind = model_class(settings)
    try:
        with torch.device("meta"):
            return kind._from_config(settings, attn_implementation="eager")
    except Exception as error:  # Whatever a model's own code makes of a config that does not fit it.
        raise UnsupportedModelError(f"transformers cannot build the model: {error!r}") from error


def is_in_tower(name: str) -> bool:
    return any(word in name for word in ("vision", "visual", "audio", "projector"))


def published_layout() -> contextlib.AbstractContextManager[object]:
    """Some experts are published transposed. transformers goes by shapes, and so saves them otherwise."""
    if not (conversions := sys.modules.get("transformers.core_model_loading")):
        return contextlib.nullcontext()
    never = property(lambda _: False, lambda *_: None)
    return mock.patch.object(conversions.Transpose, "check_dims", never, create=True)


def published(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The language model's tensors, named and split as in the published checkpoints."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # Before version 5, a model had the layout of its checkpoint.
        return tensors
    prefix = f"{model.base_model_prefix}."
    bare = {name.removeprefix(prefix): one for name, one in tensors.items() if name.startswith(prefix)}
    with published_layout():
        converted, without_prefix = (revert_weight_conversion(model, one) for one in (tensors, bare))
    # A renaming that matches only without the prefix was not undone, and vLLM would be blamed for our names.
    if missed := [name for name in bare if prefix + name in converted and name not in without_prefix]:
        raise UndefinedModelError(f"transformers does not give the published name of {missed[0]}")
    # Undoing the renaming of a vision tower's blocks also hits the language model's layers.
    return {
        re.sub(r"(language_model\.\w+)\.blocks\.", r"\1.layers.", name): converted[name] for name in converted
    }
