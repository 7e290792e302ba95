"""A model repeats a few kinds of layer. Where a pass over all of them is not worth its time, few are run."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.emulation import steps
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
        _abridged_from, steps.has_skipped_layer = before, False


def _shapes(values: Any) -> list[Any]:
    return [(one.shape, one.dtype) for one in tensors_in([values])]


def allow_abridging(model: torch.nn.Module) -> None:
    for _, layers in _stacks(model):
        stack = _Abridger(layers)
        for number, layer in enumerate(layers):
            forward = functools.partial(stack.forward, number, layer.forward)
            layer.forward = functools.update_wrapper(forward, layer.forward)


class _Abridger:
    """Layers are alike if their parts and switches are, and the shapes in and out of their first call."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers, self._kinds = layers, dict[int, int]()
        self._shares_state = False
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._results: dict[int, tuple[list[Any], Any]] = {}
        self._calls: list[Function] = []
        steps.has_skipped_layer = False

    def _note_kind(self, number: int, shapes: list[Any]) -> None:
        layer = self._layers[number]
        switches = [one for part in layer.modules() for one in vars(part).values() if isinstance(one, bool)]
        self._kinds[number] = hash((_kind(layer), *switches, *shapes))

    def _run(self, call: Function) -> Any:
        try:
            return call()
        except Exception:
            if not steps.has_skipped_layer:
                raise
        # The layer may read what a skipped one leaves for it, so only a whole pass can blame the build.
        self._shares_state = True
        for earlier in self._calls[:-1]:
            earlier()
        self._begin_pass()
        return call()

    def forward(self, number: int, usual: Function, /, *args: Any, **kwargs: Any) -> Any:
        call, given = functools.partial(usual, *args, **kwargs), _shapes((args, kwargs))
        if number not in self._kinds:
            self._note_kind(number, [*given, *_shapes(result := call())])
            return result
        tokens = next((shape[-1] for shape, dtype in given if dtype in INDEX_TYPES and shape), 0)
        if self._shares_state or tokens < _abridged_from:
            return call()
        if number == 0:
            self._begin_pass()
        self._calls.append(call)
        is_last = number == len(self._layers) - 1
        shapes, result = self._results.get(self._kinds[number], (None, None))
        if shapes == given and not is_last:
            events.deviation("Warm-up and the graphs for several requests ran one layer of each kind.")
            steps.has_skipped_layer = True
            return result
        result = self._run(call)
        self._results[self._kinds[number]] = given, result
        if is_last or self._shares_state:
            self._begin_pass()
        return result
