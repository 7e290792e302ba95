"""Which tensors a model of vLLM takes from a checkpoint, found by offering names to its own `load_weights`.

The names to offer are a parameter's own, with the renamings undone that the loader's source spells out.
"""

import ast
import contextlib
import functools
import inspect
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

Renaming = tuple[str, str]
"""A part of a parameter's name, and what a checkpoint may have in its place."""

_NAME_PART = re.compile(r"[\w.]*[a-z][\w.]*")
_STACKED_EXPERTS = re.compile(r"(?:routed_experts\.)?w(13|2)_")
_EXPERT_MATRICES = {"13": ("gate_proj", "up_proj", "w1", "w3"), "2": ("down_proj", "w2")}
_MOST_RENAMINGS = 3


@dataclass
class Slot(BaseException):
    """A part of a parameter that a loader was about to fill. It is raised, to stop that loader."""

    parameter: str
    shard: Any = None
    is_expert: bool = False
    load: Callable[[torch.Tensor], object] | None = None

    @property
    def shards(self) -> set[Any]:
        return set(self.shard) if isinstance(self.shard, tuple) else {self.shard}


def _text(node: ast.AST | None) -> str:
    is_part = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return node.value if is_part and _NAME_PART.fullmatch(node.value) else ""  # type: ignore[union-attr]


@functools.cache
def _renamings_in(module: str) -> list[Renaming]:
    pairs: list[tuple[Any, Any]] = []
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[module]))):
        match node:
            case ast.Tuple(elts=[ours, theirs, *_]) | ast.Call(
                ast.Attribute(attr="replace"), [theirs, ours, *_]
            ):
                pairs.append((ours, theirs))
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    if isinstance(value, ast.List):  # as in `packed_modules_mapping`
                        pairs += [(key, part) for part in value.elts]
                    else:
                        pairs.append(
                            (value.elts[0] if isinstance(value, ast.Tuple) and value.elts else value, key)
                        )
    return [(_text(ours), _text(theirs)) for ours, theirs in pairs if _text(ours) and _text(theirs)]


def _renamings(model: torch.nn.Module) -> list[Renaming]:
    loaders = {base for one in model.modules() for base in type(one).__mro__ if "load_weights" in vars(base)}
    found = {
        pair
        for kind in loaders
        if ".layers." not in kind.__module__
        for pair in _renamings_in(kind.__module__)
    }
    for module in model.modules():
        for fused, parts in (getattr(module, "packed_modules_mapping", None) or {}).items():
            found |= {(fused, part) for part in parts}
    return sorted(pair for pair in found if pair[0] != pair[1])


def _undone(name: str, renamings: list[Renaming]) -> list[str]:
    """The most renamed come first, since a loader may take its own names only on some of its paths."""
    names = [name]
    if found := _STACKED_EXPERTS.search(name):
        names = [name.replace(found[0], f"0.{matrix}.") for matrix in _EXPERT_MATRICES[found[1]]]
    latest = names
    for _ in range(_MOST_RENAMINGS):
        renamed = (
            re.sub(rf"\b{re.escape(ours)}\b", theirs, one, count=1)
            for one in latest
            for ours, theirs in renamings
            if ours in one and theirs not in one.replace(ours, " ")
        )
        latest = [one for one in dict.fromkeys(renamed) if one not in names]
        names = latest + names
    return names


class Loader:
    """A model whose parameters report a tensor that is meant for them, and do not take it."""

    def __init__(self, model: Any) -> None:
        self.model, self.parameters, self._renamings = (
            model,
            dict(model.named_parameters()),
            _renamings(model),
        )
        for name, parameter in self.parameters.items():
            usual = getattr(parameter, "weight_loader", default_weight_loader)
            parameter.weight_loader = functools.partial(self._report, name, usual)

    @staticmethod
    def _report(name: str, usual: Any, param: Any, loaded_weight: Any, *args: Any, **kwargs: Any) -> None:
        is_expert = "expert_id" in kwargs or len(args) > 2
        shards = (*(kwargs[key] for key in kwargs if key.endswith("shard_id")), *args[is_expert:])
        load = lambda tensor: usual(param, tensor, *args, **kwargs)  # noqa: E731
        raise Slot(name, next(iter(shards), None), is_expert, load)

    def slot_for(self, name: str, tensor: torch.Tensor) -> Slot | None:
        """None if the loader skips the name. It raises what it will for a name that it does not know."""
        try:
            loaded = self.model.load_weights(iter([(name, tensor.detach())]))
        except Slot as slot:
            return slot
        # Some parameters are copied into without their loader.
        return next(
            (Slot(one) for one in loaded or () if one in self.parameters and one.endswith(name[-8:])), None
        )

    def skips(self, name: str, tensor: torch.Tensor) -> bool:
        try:
            return not self.slot_for(name, tensor)
        except Exception:
            return False

    def slots(self, parameter: str, spellings: list[str], is_free: Callable[[str], bool]) -> dict[str, Slot]:
        """By checkpoint name, what fills a parameter: its shards if it has any, or else all of it."""
        offers = itertools.chain(*(_undone(one, self._renamings) for one in spellings))
        found = [
            (name, slot)
            for name in dict.fromkeys(offers)
            for slot in self._offer(name, parameter)
            if is_free(name)
        ]
        chosen: dict[str, Slot] = {}
        for name, slot in [one for one in found if one[1].shard is not None] or found:
            if not any(slot.shards & other.shards for other in chosen.values()):
                chosen[name] = slot
        return chosen

    def _offer(self, name: str, parameter: str) -> Iterator[Slot]:
        slot = None
        with contextlib.suppress(Exception):
            slot = self.slot_for(name, self.parameters[parameter].data)
        # A loader may name a shard that this layer's parameter lacks.
        module = self.model.get_submodule(parameter.rpartition(".")[0])
        count = len(getattr(module, "output_sizes", ())) or math.inf
        if slot and slot.parameter == parameter and not (isinstance(slot.shard, int) and slot.shard >= count):
            yield slot
