"""transformers' model in fp32, run freely or made to follow the server's trace."""

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.overrides import TorchFunctionMode

from vrepro_backends.miniature import checkpoint, definition
from vrepro_backends.miniature.config import Config, UnsupportedModelError

from .protocol import block_of
from .trace import Block, Trace

_ALIKE = 0.025  # as a share of a block's output
_NEAR_TIE = 0.05  # of the spread of a token's routing scores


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
    except UnsupportedModelError as error:
        raise CannotLoadError(str(error)) from error
    with definition.published_layout():
        model, report = type(skeleton).from_pretrained(
            None,
            config=definition.parsed(config),
            state_dict=weights,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
    if missing := sorted(name for name in report["missing_keys"] if not definition.is_in_tower(name)):
        raise CannotLoadError(f"transformers finds no {missing[0]} in the model's safetensors files")
    return model.eval()


class _Ties(TorchFunctionMode):
    """Notes the tokens for which a router's last choice was close. Rounding may then pick another expert."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tokens = torch.zeros(tokens, dtype=torch.bool)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk) and args[0].shape[:-1] == self.tokens.shape:
            scores, chosen = args[0], result[0].shape[-1]
            if chosen < scores.shape[-1]:
                best = scores.topk(chosen + 1).values
                open_scores = scores.where(scores.isfinite(), torch.nan)
                spread = (
                    (open_scores - open_scores.nanmean(dim=1, keepdim=True)).square().nanmean(dim=1).sqrt()
                )
                self.tokens |= best[:, -2] - best[:, -1] < _NEAR_TIE * spread
        return result


@dataclass
class BlockErrors:
    errors: dict[int, float]
    """By position: the distance between the two outputs, as a share of the reference's size."""
    ties: set[int]
    ambiguous: set[int]
    """The server computed these more than once and differently, and the trace does not say for whom."""


def _follow(
    block: Block, ours: torch.Tensor, tokens: list[int], trace: Trace
) -> tuple[torch.Tensor, dict[int, float], set[int]]:
    """The server's output in place of `ours`, each token's error, and the ambiguous positions."""
    theirs, errors, ambiguous = ours.clone(), {}, set()
    sizes = ours.norm(dim=1)
    sizes = sizes.clamp(min=max(float(sizes.median()), 1e-20))
    for position, token in enumerate(tokens):
        if rows := trace.rows.get((position, token)):
            outputs = trace.outputs[block][rows, : ours.shape[1]]
            distance, nearest = (outputs - ours[position]).norm(dim=1).nan_to_num(torch.inf).min(dim=0)
            theirs[position], errors[position] = outputs[nearest], float(distance / sizes[position])
            if (outputs - outputs[nearest]).norm(dim=1).max() > _ALIKE * sizes[position]:
                ambiguous.add(position)
    return theirs, errors, ambiguous


@torch.inference_mode()
def run(model: Any, tokens: list[int], trace: Trace | None) -> tuple[torch.Tensor, dict[Block, BlockErrors]]:
    """The logits. With a trace, each block gets the server's earlier outputs, so that no error builds up."""
    found: dict[Block, BlockErrors] = {}
    ties = _Ties(len(tokens))

    def compare(block: Block, module: Any, args: Any, output: Any) -> Any:
        ours = output[0] if isinstance(output, tuple) else output
        assert trace
        if trace.outputs[block].shape[1] < ours.shape[-1] or ours.numel() != len(tokens) * ours.shape[-1]:
            return output
        theirs, errors, ambiguous = _follow(block, ours.reshape(len(tokens), -1), tokens, trace)
        found[block] = BlockErrors(errors, set(ties.tokens.nonzero()[:, 0].tolist()), ambiguous)
        ties.tokens.zero_()
        theirs = theirs.view(ours.shape)
        return (theirs, *output[1:]) if isinstance(output, tuple) else theirs

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if trace and (block := block_of(name)) in trace.outputs:
                hooks.enter_context(module.register_forward_hook(functools.partial(compare, block)))
        with ties:
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False)[0]
    return logits[0], found
