"""Judges the distances between the server and the reference."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch

from . import model as reference
from .trace import Block, Trace
from .traffic import Sequence

# What rounding to so many bits may do to a block's output, as a share of its size.
_BLOCK_LIMITS = {16: 0.025, 8: 0.12, 4: 0.45}
# The same for the logits of a reference that ran freely, where errors build up from layer to layer.
_WHOLE_LIMITS = {16: 0.1, 8: 0.25, 4: 0.6}
# An indexer scores keys in fp8, so it and the reference disagree on a few of the keys that it keeps.
_SPARSE_LIMIT = 0.45
_ONE_TOKEN = 2.5  # times the limit of a phase's median
_STRAY_ROUTES = 2  # tokens that rounding may send to another expert although their choice was not close
_DRIFT = 0.003  # The server rounds its residual stream after each block, and the reference does not.


@dataclass
class Distances:
    """Of one part of the model. Each is a share of its limit, so that 1 is as far as rounding goes."""

    name: str
    layer: int | None = None
    strays: float = 0
    """How many single tokens may be far off."""
    by_phase: dict[str, list[tuple[float, float, int]]] = field(default_factory=lambda: defaultdict(list))
    """The share, the error itself and the position."""

    def add(self, sequence: Sequence, position: int, error: float, limit: float) -> None:
        if phase := sequence.phase(position):
            error = math.inf if math.isnan(error) else error
            self.by_phase[phase].append((error / limit, error, position))

    @property
    def score(self) -> float:
        """Above 1, the part is wrong."""
        shares = {phase: [share for share, *_ in found] for phase, found in self.by_phase.items()}
        worst = sorted((share for some in shares.values() for share in some), reverse=True)
        single = worst[int(self.strays)] / _ONE_TOKEN if len(worst) > self.strays else 0
        # A median of very few tokens is no better than a single one.
        return max([single, *(median(some) for some in shares.values() if len(some) > 2 * _STRAY_ROUTES)])

    @property
    def median_error(self) -> float:
        return median(error for found in self.by_phase.values() for _, error, _ in found)

    def lines(self) -> Iterator[str]:
        for phase, found in self.by_phase.items():
            share, error, _ = sorted(found)[len(found) // 2]
            _, worst, position = max(found)
            limit = f" (limit {error / share:.1%})" if 0 < share < math.inf else ""
            most = f"at most {worst:.1%} at position {position}"
            yield f"{self.name}, {phase}: median {error:.1%}{limit}, {most}"


def _add_logprobs(
    head: Distances,
    greedy: Distances,
    sequence: Sequence,
    logits: torch.Tensor,
    limit: float,
    left_out: Container[int] = (),
) -> None:
    logprobs, sizes = logits.log_softmax(dim=1), logits.square().mean(dim=1).sqrt()
    for position, said in sequence.logprobs.items():
        if position not in left_out:
            apart = torch.tensor(list(said.values())) - logprobs[position, list(said)]
            head.add(sequence, position, float(apart.abs().mean() / sizes[position]), limit)
    for position, token in enumerate(sequence.output, len(sequence.prompt) - 1):
        if position not in left_out:
            shortfall = logprobs[position].max() - logprobs[position, token]
            greedy.add(sequence, position, float(shortfall / sizes[position]), 2 * limit)


def layer_by_layer(model: Any, sequences: list[Sequence], trace: Trace, sparse_from: int) -> list[Distances]:
    """In the order in which the model computes. The last two are the logprobs and the choice of tokens."""
    blocks: dict[Block, Distances] = {}
    head, greedy = Distances("the final norm and head"), Distances("the choice of tokens")
    for sequence in sequences:
        logits, found = reference.run(model, sequence.inputs, trace)
        for depth, ((layer, part), one) in enumerate(found.items()):
            distances = blocks.setdefault((layer, part), Distances(f"layer {layer}'s {part}", layer))
            distances.strays = _STRAY_ROUTES if one.ties else distances.strays
            limit = _BLOCK_LIMITS[trace.bits[layer, part]] + _DRIFT * math.sqrt(depth)
            for position in one.errors.keys() - one.ties:
                is_sparse = part == "attention" and 0 < sparse_from <= position
                distances.add(sequence, position, one.errors[position], limit + is_sparse * _SPARSE_LIMIT)
        # There the reference may have followed another request, whose token took another expert.
        ambiguous = {position for one in found.values() for position in one.ambiguous}
        limit = _BLOCK_LIMITS[16] + _DRIFT * math.sqrt(len(found))
        _add_logprobs(head, greedy, sequence, logits, limit, ambiguous)
    return [*blocks.values(), head, greedy]


def end_to_end(model: Any, sequences: list[Sequence], bits: int) -> list[Distances]:
    """Only medians count, since a token that took another expert is far off in a healthy run too."""
    head, greedy = (
        Distances("the logprobs", strays=math.inf),
        Distances("the choice of tokens", strays=math.inf),
    )
    for sequence in sequences:
        _add_logprobs(
            head, greedy, sequence, reference.run(model, sequence.inputs, None)[0], _WHOLE_LIMITS[bits]
        )
    return [head, greedy]
