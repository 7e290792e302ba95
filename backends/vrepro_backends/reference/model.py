"""The first reference: transformers' model in fp32."""

import contextlib
import functools
import inspect
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import transformers
from torch.overrides import TorchFunctionMode

from vrepro_backends.miniature import checkpoint, definition
from vrepro_backends.miniature.config import EXPERT_KEYS, MANIFEST, Config, UnsupportedModelError, first_of
from vrepro_backends.miniature.schemes import WHOLE, scheme_of

from .follow import Follower
from .protocol import Block
from .rounding import Rounding

_ROUNDED_ANEW = 0.1
_NEAR_TIE = 0.05  # of the spread of a token's routing scores
_KDA, _KDA_CHUNK = "chunk_kimi_delta_attention", 8


class CannotLoadError(Exception):
    """transformers has the architecture, but cannot run this checkpoint here."""


def load(folder: Path, config: Config) -> Any:
    """Raises `UnsupportedModelError` only where transformers lacks the model."""
    skeleton = definition.skeleton(config)
    tensors = skeleton.state_dict()
    if (size := 8 * sum(one.numel() for one in tensors.values())) > psutil.virtual_memory().available:
        raise CannotLoadError(
            f"the reference needs {size / 2**30:.0f} GiB of the host's memory; use mini/auto"
        )
    try:
        wanted = list(definition.published(skeleton, tensors))
        weights = checkpoint.read_weights(folder, checkpoint.settings_of(folder, config), wanted)
    except definition.UndefinedModelError:
        raise
    except UnsupportedModelError as error:
        raise CannotLoadError(str(error)) from error
    settings = definition.parsed(config)
    settings._experts_implementation = "eager"  # Its products are plain ones, whose inputs can be rounded.
    with definition.published_layout():
        model, report = type(skeleton).from_pretrained(
            None,
            config=settings,
            state_dict=weights,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
    if missing := sorted(name for name in report["missing_keys"] if not definition.is_in_tower(name)):
        raise CannotLoadError(f"transformers finds no {missing[0]} in the model's safetensors files")
    return model.eval()


def _short_kda_chunks(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Any length gives the same result, but transformers holds a chunk's worth of decays for every token."""
    modeling = inspect.getmodule(model)
    if not (kda := getattr(modeling, _KDA, None)):
        return contextlib.nullcontext()
    return mock.patch.object(modeling, _KDA, functools.partial(kda, chunk_size=_KDA_CHUNK))


class _Routing(TorchFunctionMode):
    """Tells of a router's choices, and where its last one was close. Rounding may then pick another."""

    def __init__(self, follower: Follower, experts: int) -> None:
        super().__init__()
        self._follower, self._experts = follower, experts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk) and args[0].shape[:-1] == (self._follower.length,):
            scores, chosen = args[0], result[0].shape[-1]
            if chosen < scores.shape[-1]:
                best, open_scores = scores.topk(chosen + 1).values, scores.where(scores.isfinite(), torch.nan)
                spread = (
                    (open_scores - open_scores.nanmean(dim=1, keepdim=True)).square().nanmean(dim=1).sqrt()
                )
                self._follower.note_ties(best[:, -2] - best[:, -1] < _NEAR_TIE * spread)
            if scores.shape[-1] == self._experts:
                self._follower.note_experts(result[1])
        return result


class Transformers:
    name = f"transformers {transformers.__version__}"

    def __init__(self, folder: Path, config: Config) -> None:
        self.model, self._config = load(folder, config), config
        settings = checkpoint.settings_of(folder, config)
        self._rounding = Rounding(self.model, settings)
        scheme = scheme_of(settings, "model.layers.0.mlp.up_proj")
        # vLLM rounds a fused matrix's shards to one scale, which shifts them all one way. A miniature's stay.
        is_rounded_anew = scheme and scheme.block[0] == WHOLE and not (folder / MANIFEST).exists()
        self.size_slack = _ROUNDED_ANEW if is_rounded_anew else 0.0

    def bits(self, block: Block) -> int:
        return 16

    def other_outputs(self, module: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """A kernel may leave the activations of a small batch as they are, so both ways count."""
        if not self._rounding.applies_to(module):
            return []
        with self._rounding:
            return [module.forward(*args, **kwargs)]

    def _indexed(self, follower: Follower, module: Any, args: Any, keys: Any) -> None:
        top_k = first_of(self._config, "index_topk")
        if top_k and isinstance(keys, torch.Tensor) and keys.shape[:-1] == (1, follower.length):
            follower.take_keys(keys[0], top_k)

    @torch.inference_mode()
    def logits(self, tokens: list[int], follower: Follower | None) -> torch.Tensor:
        with _short_kda_chunks(self.model), contextlib.ExitStack() as hooks:
            if follower:
                hooks.enter_context(_Routing(follower, first_of(self._config, *EXPERT_KEYS)))
                for name, module in self.model.named_modules():
                    if name.endswith(".indexer"):
                        hooks.enter_context(
                            module.register_forward_hook(functools.partial(self._indexed, follower))
                        )
            return self.model(input_ids=torch.tensor([tokens]), use_cache=False)[0][0]
