"""A model's tensors, filled at random. A tensor's values depend only on its name, its shape and the seed."""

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


def noise_for(name: str, shape: torch.Size, seed: int, neutral: float, width: int) -> torch.Tensor:
    """Sized to keep activations near 1, so that every layer shows in the logits."""
    noise = torch.randn(shape, generator=seeded(seed, name))
    if name.endswith(("embed_tokens.weight", "embed.weight")):
        values = noise
    elif len(shape) > 1 and not name.endswith("bias"):
        values = noise * (width if name.endswith("gate_up_proj") else shape[-1]) ** -0.5
    elif name.endswith("dt_bias"):
        values = noise - 4  # a slow decay, so that the recurrent state matters
    elif name.endswith(("sinks", "sink")):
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


def refuse_large(parameters: int) -> None:
    if parameters > _MOST_PARAMETERS:
        raise UnsupportedModelError(
            f"it has {parameters:,} parameters, over the limit of {_MOST_PARAMETERS:,}"
        )


def random_weights(config: Config, seed: int) -> Tensors:
    model, width = skeleton(config), first_of(config, "hidden_size")
    blanks = _blank_tensors(model)
    refuse_large(sum(one.numel() for one in blanks.values()))
    tensors = {
        name: noise_for(name, blank.shape, seed, float(blank[(0,) * blank.dim()]), width)
        for name, blank in published(model, blanks).items()
    }
    if model.config.tie_word_embeddings:  # The table is also the head, and logits should stay near 1.
        tensors |= {name: one * width**-0.5 for name, one in tensors.items() if "embed_tokens." in name}
    return tensors
