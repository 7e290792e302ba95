"""A model repeats a few kinds of layer. Where a pass over all of them is not worth its time, few are run."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.patching import Function, change

from .tensors import INDEX_TYPES, tensors_in

_FEWEST_LAYERS = 2  # some fusions span the boundary between two
_abridged_from: float = math.inf


def _kind(layer: torch.nn.Module) -> tuple[Any, ...]:
    return tuple(
        (
            name,
            type(part),
            getattr(part, "sliding_window", None),
            *(one.shape for one in part.parameters(recurse=False)),
        )
        for name, part in layer.named_modules()
    )


def _stacks(model: torch.nn.Module) -> list[tuple[Any, list[Any]]]:
    """Each module that has layers, with those of this pipeline stage."""
    return [
        (stack, list(stack.layers)[getattr(stack, "start_layer", 0) : getattr(stack, "end_layer", None)])
        for stack in list[Any](model.modules())
        if isinstance(getattr(stack, "layers", None), torch.nn.ModuleList)
    ]


def cut(model: torch.nn.Module, depth: int) -> None:
    """Run only the first layers, as a pipeline's first stage would. Weights and KV cache stay whole."""
    for stack, layers in _stacks(model):
        whole, kinds = stack.layers, list(map(_kind, layers))
        kept = max([_FEWEST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)])
        # A draft model reads the outputs of layers at fixed depths.
        if len(whole) != depth or kept >= len(kinds) or getattr(stack, "aux_hidden_state_layers", None):
            continue
        if "end_layer" in vars(stack):
            end = getattr(stack, "start_layer", 0) + kept
            change(stack, "end_layer", end, "only the first layers are compiled.")
        else:  # a model from transformers runs all the layers that it has
            stack.idle_layers = whole[kept:]
            change(stack, "layers", whole[:kept], "only the first layers are compiled.")
        events.deviation(
            f"The first {kept} of {len(kinds)} layers hold every kind, and only those were compiled and run."
        )


@contextlib.contextmanager
def abridged(from_tokens: int = 0) -> Iterator[None]:
    """In a batch of at least so many tokens, a layer that is like an earlier one takes that one's result."""
    global _abridged_from
    before, _abridged_from = _abridged_from, from_tokens
    try:
        yield
    finally:
        _abridged_from = before


def _shapes(values: Any) -> list[Any]:
    return [(one.shape, one.dtype) for one in tensors_in([values])]


def allow_abridging(model: torch.nn.Module) -> None:
    for _, layers in _stacks(model):
        _abridge(layers)


def _abridge(layers: list[Any]) -> None:
    """Layers are alike if their parts and switches are, and the shapes in and out of their first call."""
    kinds: dict[int, int] = {}
    results: dict[int, tuple[list[Any], Any]] = {}

    def forward(number: int, usual: Function, *args: Any, **kwargs: Any) -> Any:
        if number in kinds and _abridged_from == math.inf:
            return usual(*args, **kwargs)
        given = _shapes((args, kwargs))
        tokens = next((shape[-1] for shape, dtype in given if dtype in INDEX_TYPES and shape), 0)
        may_skip = number in kinds and tokens >= _abridged_from
        shapes, result = results.get(kinds.get(number, 0), (None, None))
        if may_skip and shapes == given and 0 < number < len(layers) - 1:
            events.deviation("Warm-up and the graphs for several requests ran one layer of each kind.")
            return result
        if number == 0:
            results.clear()
        result = usual(*args, **kwargs)
        if number not in kinds:
            parts = layers[number].modules()
            switches = [one for part in parts for one in vars(part).values() if isinstance(one, bool)]
            kinds[number] = hash((_kind(layers[number]), *switches, *given, *_shapes(result)))
        elif number == len(layers) - 1:
            results.clear()
        elif may_skip:
            results[kinds[number]] = given, result
        return result

    for number, layer in enumerate(layers):
        layer.forward = functools.update_wrapper(
            functools.partial(forward, number, layer.forward), layer.forward
        )
