"""Makes a reference follow the server's trace, so that each block is judged on its own.

A block takes the server's input where that is its own but for rounding, and the server's choice of keys. Its
output is compared with the server's, which then takes its place.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from .protocol import Block, block_of
from .trace import Trace, block_input, block_output

_SAME_INPUT = 0.015  # as a share of its size
_ALIKE = 0.025  # as a share of a block's output
_FEWEST_DROPPED = 12  # keys that a choice by chance would miss, for a choice to be judged


@dataclass
class BlockErrors:
    """Each is by position."""

    errors: dict[int, float] = field(default_factory=dict)
    """The distance between the two outputs, as a share of the reference's size."""
    gains: dict[int, float] = field(default_factory=dict)
    """The logarithm of the size of the server's output over the reference's."""
    ambiguous: set[int] = field(default_factory=set)
    """The server computed these more than once and differently, and the trace does not say for whom."""
    ties: set[int] = field(default_factory=set)
    """Rounding may have sent these to other experts."""
    rerouted: set[int] = field(default_factory=set)
    """The server is known to have sent these to other experts."""
    missed_keys: dict[int, float] = field(default_factory=dict)
    """How many keys only one side chose, as a share of how many a choice by chance would give."""
    has_spare_keys: bool = False
    """The indexer chose more than its top-k, as one of pools does. A kernel may drop those over it."""
    is_routed: bool = False
    is_rounded: bool = False
    """The reference rounded the activations as the checkpoint's scheme has the server do."""


class Reference(Protocol):
    name: str
    model: torch.nn.Module
    size_slack: float
    """By how much more than usual the size of a block's output may rightly differ."""

    def logits(self, tokens: list[int], follower: "Follower | None") -> torch.Tensor: ...

    def bits(self, block: Block) -> int:
        """The narrowest floats that it computes that block in by itself."""

    def other_outputs(self, module: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """The block's results under other ways to round."""


def _distances(rows: torch.Tensor, ours: torch.Tensor) -> torch.Tensor:
    return (rows.float() - ours).norm(dim=-1).nan_to_num(torch.inf)


class Follower:
    """For one sequence. A reference tells it of its own choices of experts and keys."""

    def __init__(self, reference: Reference, tokens: list[int], trace: Trace) -> None:
        self._reference, self._trace, self.length = reference, trace, len(tokens)
        places = enumerate(trace.rows.get(key) for key in enumerate(tokens))
        self._rows = {position: rows for position, rows in places if rows}
        self._pending: dict[Block, BlockErrors] = defaultdict(BlockErrors)
        self.found: dict[Block, BlockErrors] = {}
        self.block: Block | None = None
        """The one that is being computed."""

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, module in self._reference.model.named_modules():
                if (block := block_of(name)) in self._trace.outputs:
                    before, after = (functools.partial(hook, block) for hook in (self._before, self._after))
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(after, with_kwargs=True))
            yield

    def _as_rows(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        fits = tensor is not None and tensor.numel() == self.length * tensor.shape[-1]
        return tensor.reshape(self.length, -1) if tensor is not None and fits else None

    def _before(self, block: Block, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.block, given = block, block_input(args, kwargs)
        ours, theirs = self._as_rows(given), self._trace.inputs.get(block)
        if given is None or ours is None or theirs is None or theirs.shape[1] != ours.shape[1]:
            return None
        taken = ours.clone()
        for position, rows in self._rows.items():
            distance, nearest = _distances(theirs[rows], ours[position]).min(dim=0)
            if distance < _SAME_INPUT * ours[position].float().norm():
                taken[position] = theirs[rows[nearest]]
        swap: Callable[[Any], Any] = lambda one: taken.view(given.shape) if one is given else one  # noqa: E731
        return tuple(map(swap, args)), {name: swap(one) for name, one in kwargs.items()}

    def _after(self, block: Block, module: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        output, outputs = block_output(result, kwargs), self._trace.outputs[block]
        if output is None or (ours := self._as_rows(output)) is None or outputs.shape[1] < ours.shape[1]:
            self.block = None
            return
        others = self._reference.other_outputs(module, args, kwargs) if self._trace.bits[block] < 16 else []
        ways = torch.stack([ours, *(self._as_rows(block_output(one, {})) for one in others)]).float()
        found, theirs, self.block = self._pending[block], ours.clone(), None
        self.found[block], found.is_rounded = found, bool(others)
        sizes = ways[0].norm(dim=1)
        sizes = sizes.clamp(min=max(float(sizes.median()), 1e-20))
        for position, rows in self._rows.items():
            served = outputs[rows, : ours.shape[1]]
            distances = _distances(served[:, None], ways[:, position])
            row, way = divmod(int(distances.argmin()), len(ways))
            theirs[position] = served[row]
            found.errors[position] = float(distances[row, way] / sizes[position])
            found.gains[position] = float((served[row].norm() / ways[way, position].norm()).log())
            if _distances(served, served[row]).max() > _ALIKE * sizes[position]:
                found.ambiguous.add(position)
        output.copy_(theirs.view(output.shape))

    def note_ties(self, is_close: torch.Tensor) -> None:
        """For each token, whether a choice of the reference's router was close."""
        if self.block:
            self._pending[self.block].is_routed = True
            self._pending[self.block].ties |= set(is_close.nonzero()[:, 0].tolist())

    def note_experts(self, ours: torch.Tensor) -> None:
        """A tie that the server decided in the same way is none."""
        if not self.block or (theirs := self._trace.experts.get(self.block)) is None:
            return
        found = self._pending[self.block]
        for position, rows in self._rows.items():
            # Shared experts that are fused with the others follow them.
            choices = [set(row) for row in theirs[rows, : ours.shape[1]].tolist()]
            if all(choice == set(ours[position].tolist()) for choice in choices):
                found.ties.discard(position)
            elif all(choice != set(ours[position].tolist()) and -1 not in choice for choice in choices):
                found.rerouted.add(position)

    def take_keys(self, ours: torch.Tensor, sparse_from: int) -> None:
        """Puts the server's choice into `ours`, which has a row of keys for each token."""
        if not self.block or (theirs := self._trace.keys.get(self.block)) is None:
            return
        for position, rows in self._rows.items():
            own = {key for key in ours[position].tolist() if 0 <= key <= position}
            if position < sparse_from or not own:
                continue
            self._pending[self.block].has_spare_keys |= len(own) > sparse_from
            choices = ({key for key in row if key >= 0} for row in theirs[rows].tolist())
            served = min(choices, key=lambda choice: len(choice ^ own))
            if (by_chance := 2 * len(own) * (1 - len(own) / (max(own) + 1))) >= 2 * _FEWEST_DROPPED:
                self._pending[self.block].missed_keys[position] = len(served ^ own) / by_chance
            # More or fewer keys than the reference's are a mistake, which the output then shows.
            if len(served) == len(own) and max(served) <= position:
                is_used = (ours[position] >= 0) & (ours[position] <= position)
                if int(is_used.sum()) == len(served):
                    ours[position, is_used] = ours.new_tensor(sorted(served))


@torch.inference_mode()
def run(
    reference: Reference, tokens: list[int], trace: Trace
) -> tuple[torch.Tensor, dict[Block, BlockErrors]]:
    """The logits that follow from the server's blocks, and each block's errors."""
    follower = Follower(reference, tokens, trace)
    with follower.hooked():
        return reference.logits(tokens, follower), follower.found
