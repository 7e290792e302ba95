"""A model's tensors, filled at random. A tensor's values depend only on its name, its shape and the seed."""

import re
import zlib
from typing import Any

import torch

from .config import Config, UnsupportedModelError, first_of
from .definition import is_in_tower, published, skeleton

Tensors = dict[str, torch.Tensor]

_KEPT_IN_FP32 = ("A_log", "dt_bias", "e_score_correction_bias", "_base", "_scale")
_MOST_PARAMETERS = 500_000_000


def seeded(seed: int, name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))


def _random(name: str, shape: torch.Size, seed: int, neutral: float, width: int) -> torch.Tensor:
    """Sized to keep activations near 1, so that every layer shows in the logits."""
    noise = torch.randn(shape, generator=seeded(seed, name))
    if name.endswith("embed_tokens.weight"):
        values = noise
    elif len(shape) > 1 and not name.endswith("bias"):
        values = noise * (width if name.endswith("gate_up_proj") else shape[-1]) ** -0.5
    elif name.endswith("dt_bias"):
        values = noise - 4  # a slow decay, so that the recurrent state matters
    elif name.endswith("sinks"):
        values = noise + 4  # about as heavy as a window of keys
    else:
        values = noise / 10 + (1 if name.endswith("_scale") else neutral)
    return values if name.endswith(_KEPT_IN_FP32) else values.bfloat16()


def _blank_tensors(model: Any) -> Tensors:
    """A norm's weight has the value at which it changes nothing: 1 in most models, and 0 in some."""
    tensors = {name: torch.zeros(()).expand(one.shape) for name, one in model.state_dict().items()}
    for name, module in model.named_modules():
        if "Norm" in type(module).__name__ and f"{name}.weight" in tensors:
            model._init_weights(module.to_empty(device="cpu", recurse=False))
            tensors[f"{name}.weight"] = module.weight.detach()
    if model.config.tie_word_embeddings:
        tensors = {name: one for name, one in tensors.items() if not name.endswith("lm_head.weight")}
    return {name: one for name, one in tensors.items() if not is_in_tower(name)}


def _draft_layers(model: Any, config: Config, tensors: Tensors, seed: int) -> Tensors:
    """MTP's tensors, which transformers skips. They copy the last layer, so that some drafts are accepted."""

    def ending(pattern: str) -> tuple[str, torch.Tensor]:
        return next((name, one) for name, one in tensors.items() if re.search(pattern, name))

    layers, width = first_of(config, "num_hidden_layers"), first_of(config, "hidden_size")
    skipped = " ".join(model._keys_to_ignore_on_load_unexpected or ())
    is_apart = "^mtp" in skipped  # as in Qwen's checkpoints; DeepSeek's go on counting layers
    if not (count := first_of(config, "num_nextn_predict_layers", "mtp_num_hidden_layers") or is_apart):
        return {}
    name, embedding = ending(r"embed_tokens\.weight$")
    stem = name.removesuffix("embed_tokens.weight")
    last = f"{stem}layers.{layers - 1}."
    layer = {name.removeprefix(last): one for name, one in tensors.items() if name.startswith(last)}
    norm = tensors.get(f"{stem}norm.weight", torch.ones(width).bfloat16())
    mixer = torch.randn(width, 2 * width, generator=seeded(seed, "draft")) * width**-0.5 / 8
    mixer = (mixer + torch.eye(width, 2 * width)).bfloat16()
    if is_apart:
        own = {f"{name}.weight": norm for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        own |= {f"layers.{number}.{name}": one for number in range(count) for name, one in layer.items()}
        return {f"mtp.{name}": one for name, one in (own | {"fc.weight": mixer}).items()}
    head = embedding if model.config.tie_word_embeddings else ending(r"head\.weight$")[1]
    layer |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")}
    layer |= {"eh_proj.weight": mixer, "embed_tokens.weight": embedding, "shared_head.head.weight": head}
    return {
        f"{stem}layers.{layers + number}.{name}": layer[name] for number in range(count) for name in layer
    }


def random_weights(config: Config, seed: int) -> Tensors:
    model, width = skeleton(config), first_of(config, "hidden_size")
    blanks = _blank_tensors(model)
    if (size := sum(one.numel() for one in blanks.values())) > _MOST_PARAMETERS:
        raise UnsupportedModelError(f"it has {size:,} parameters, over the limit of {_MOST_PARAMETERS:,}")
    tensors = {
        name: _random(name, blank.shape, seed, float(blank[(0,) * blank.dim()]), width)
        for name, blank in published(model, blanks).items()
    }
    if model.config.tie_word_embeddings:  # The table is also the head, and logits should stay near 1.
        tensors |= {name: one * width**-0.5 for name, one in tensors.items() if "embed_tokens." in name}
    return tensors | _draft_layers(model, config, tensors, seed)
