"""vLLM's own loader, over tensors that have a checkpoint's names, shapes and dtypes, and no values."""

import copy
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import _TYPES as DTYPES
from torch.utils._python_dispatch import _disable_current_modes
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from vrepro_backends import events
from vrepro_backends.emulation import blame
from vrepro_backends.miniature import checkpoint, definition, schemes
from vrepro_backends.miniature.config import UnsupportedModelError
from vrepro_backends.model_files import stored_headers, with_few_experts

from .operations import MOST_VALUES
from .tensors import HOST, META, mark_unknown

Tensors = dict[str, torch.Tensor]
_LAYER = re.compile(r"(.*?\.\d+\.)(.*)")
_FIX = "give a folder with its safetensors files with --hf-config"


class _Loader(DefaultModelLoader):
    tensors: Tensors

    def get_all_weights(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for name, like in self.tensors.items():
            # A scale of zero would be refused.
            make = torch.ones if like.is_floating_point() and like.numel() <= MOST_VALUES else torch.empty
            tensor = make(like.shape, dtype=like.dtype, device=HOST)
            mark_unknown(tensor)
            yield name, tensor


def _one_layer_of_each_kind(tensors: Tensors) -> Tensors:
    """And the last, which is all that a pipeline's last stage may hold."""
    layers: dict[str, list[Any]] = {}
    for name, tensor in tensors.items():
        if match := _LAYER.match(name):
            layers.setdefault(match[1], []).append((match[2], tensor.shape))
    first = {tuple(parts): layer for layer, parts in reversed(layers.items())}
    kept = {*first.values(), *list(layers)[-1:]}
    return {name: one for name, one in tensors.items() if not (at := _LAYER.match(name)) or at[1] in kept}


def _in_fp8_blocks(tensors: Tensors, settings: dict[str, Any]) -> Tensors:
    """This format keeps each tensor's name and shape, those of fused experts too."""
    stored = dict(tensors)
    for name, tensor in tensors.items():
        is_matrix = tensor.dim() == (2 if name.endswith(".weight") else 3) and "bias" not in name
        if is_matrix and (scheme := schemes.scheme_of(settings, name.removesuffix(".weight"))):
            blocks = [-(-size // block) for size, block in zip(tensor.shape[-2:], scheme.block, strict=True)]
            stored[name] = tensor.to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = tensor.new_empty(*tensor.shape[:-2], *blocks, dtype=torch.float32)
    return stored


def _by_definition(folder: Path, model_config: Any) -> tuple[Tensors, bool]:
    """The tensors that transformers would save, and whether published ones surely have those shapes."""
    import transformers

    overrides = model_config.hf_overrides or {}
    config = json.loads((folder / "config.json").read_bytes()) | overrides
    is_nested = any(isinstance(value, dict) for value in overrides.values())
    if is_nested or not hasattr(transformers, config["architectures"][0]):
        raise UnsupportedModelError("transformers does not define the model as it is served")
    model, settings = definition.skeleton(config), checkpoint.settings_of(folder, config)
    tensors = {name: one for name, one in model.state_dict().items() if not definition.is_in_tower(name)}
    tensors = with_few_experts(definition.published(model, _one_layer_of_each_kind(tensors)))
    if not settings:
        return tensors, True
    if settings.get("quant_method") == "fp8" and settings.get("weight_block_size"):
        return _in_fp8_blocks(tensors, settings), True
    with META:
        return checkpoint.quantized(tensors, settings, seed=0), False


def _is_about_our_tensors(error: Exception, are_shapes_sure: bool) -> bool:
    """A loader looks names up, and refuses those that it does not know."""
    if isinstance(error, NameError | ImportError) or blame.explain(error):
        return False
    return not are_shapes_sure or isinstance(error, LookupError | AttributeError | ValueError)


def _load(load_config: Any, tensors: Tensors, model: Any, model_config: Any, **options: Any) -> None:
    loader: Any = _Loader(copy.copy(load_config))
    vars(loader).update(options, tensors=tensors)
    loader.load_weights(model, model_config)
    events.tensors_loaded(len(tensors))


def _load_by_definition(load_config: Any, folder: Path, model: Any, model_config: Any) -> None:
    unloaded = f"{type(model).__name__} kept dummy weights, so its loading was not checked"
    try:
        with _disable_current_modes():
            tensors, are_shapes_sure = _by_definition(folder, model_config)
    except Exception as error:  # Whatever transformers makes of this config.
        return events.unchecked(f"{unloaded} ({error!s:.200}); {_FIX}.")
    try:
        _load(load_config, tensors, model, model_config, track_weights_loading=lambda *args, **kwargs: None)
    except Exception as error:
        if not _is_about_our_tensors(error, are_shapes_sure):
            raise
        return events.unchecked(f"{unloaded}: it refused what transformers defines ({error!r:.200}); {_FIX}.")
    return events.deviation(
        "The checkpoint's names and shapes were those that transformers defines, for one layer of each kind."
    )


def load_without_values(load_config: Any, model: Any, model_config: Any) -> None:
    folder, speculation = Path(model_config.model), get_current_vllm_config().speculative_config
    is_draft = speculation and model_config is speculation.draft_model_config
    headers = stored_headers(folder)
    if headers:
        tensors = {
            name: torch.empty(shape, dtype=DTYPES[dtype], device=META)
            for name, (dtype, shape) in headers.items()
        }
        _load(load_config, tensors, model, model_config)
        events.deviation("The checkpoint's own names and shapes were loaded, with three experts a layer.")
    elif headers is not None and is_draft:
        events.unchecked(f"The draft model kept dummy weights, so its loading was not checked; {_FIX}.")
    elif headers is not None:
        _load_by_definition(load_config, folder, model, model_config)
