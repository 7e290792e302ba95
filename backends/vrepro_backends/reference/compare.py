"""Judges the distances between the server and the reference."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from statistics import median

import torch

from . import follow
from .protocol import Block
from .trace import Trace
from .traffic import Sequence

# What rounding to so many bits may do to a block's output, as a share of its size.
_BLOCK_LIMITS = {16: 0.025, 8: 0.12, 4: 0.45}
# The same for an MLP whose activations the reference rounds too.
_ROUNDED_MLP_LIMITS = {16: 0.025, 8: 0.08, 4: 0.2}
# The same for the logits of a reference that ran freely, where errors build up from layer to layer.
_WHOLE_LIMITS = {16: 0.1, 8: 0.25, 4: 0.6}
# An indexer scores keys in fp8, so it and the reference disagree on a few of the keys that it keeps.
_MISSED_KEYS = 0.3  # of those that a choice by chance would miss
_SPARSE_LIMIT = 0.45  # more for the output, where the reference cannot take the server's keys
# Rounding errors cancel over many tokens, and a wrong scale does not.
_GAIN_LIMIT, _ROUNDED_MLP_GAIN_LIMIT = 0.01, 0.004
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
    gains: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    gain_limit: float = _GAIN_LIMIT
    rerouted: int = 0

    def add(self, sequence: Sequence, position: int, error: float, limit: float, gain: float = 0) -> None:
        if phase := sequence.phase(position):
            error = math.inf if math.isnan(error) else error
            self.by_phase[phase].append((error / limit, error, position))
            self.gains[phase].append(gain if math.isfinite(gain) else 0)

    def _gain(self, phase: str) -> tuple[float, float]:
        """How much larger the server's output is than the reference's, and the limit of that."""
        gains, error = self.gains[phase], min(median(error for _, error, _ in self.by_phase[phase]), 1)
        middle = median(gains)
        uncertainty = 2 * median(abs(gain - middle) for gain in gains) / math.sqrt(len(gains))
        # Noise adds to the size of whichever side has it. Tokens share the noise of their keys and weights.
        return middle, self.gain_limit + error**2 / 2 + error / 16 + 4 * uncertainty

    @property
    def score(self) -> float:
        """Above 1, the part is wrong."""
        shares = {phase: [share for share, *_ in found] for phase, found in self.by_phase.items()}
        worst = sorted((share for some in shares.values() for share in some), reverse=True)
        single = worst[int(self.strays)] / _ONE_TOKEN if len(worst) > self.strays else 0
        # A median of very few tokens is no better than a single one.
        phases = [phase for phase in shares if len(shares[phase]) > 2 * _STRAY_ROUTES]
        gains = (abs(gain) / limit for gain, limit in map(self._gain, phases))
        return max([single, *(median(shares[phase]) for phase in phases), *gains])

    @property
    def median_error(self) -> float:
        return median(error for found in self.by_phase.values() for _, error, _ in found)

    def lines(self) -> Iterator[str]:
        for phase, found in self.by_phase.items():
            share, error, _ = sorted(found)[len(found) // 2]
            _, worst, position = max(found)
            limit = f" (limit {error / share:.1%})" if 0 < share < math.inf else ""
            most = f"at most {worst:.1%} at position {position}"
            gain, gain_limit = self._gain(phase)
            size = f", size {math.expm1(gain):+.1%} (limit {gain_limit:.1%})" if gain else ""
            yield f"{self.name}, {phase}: median {error:.1%}{limit}, {most}{size}"
        if self.rerouted:
            yield f"{self.name}: the server chose other experts for {self.rerouted} tokens"


@dataclass
class Comparison:
    reference: str
    parts: list[Distances]
    """In the order in which the model computes."""
    is_by_layer: bool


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


def _left_out(sequence: Sequence, found: follow.BlockErrors) -> set[int]:
    """The ties, except where the server chose other experts for most tokens. Rounding does not do that."""
    by_phase = defaultdict(set)
    for position in found.errors:
        by_phase[sequence.phase(position)].add(position)
    wrong = (
        some for some in by_phase.values() if len(some) > 8 and 2 * len(some & found.rerouted) > len(some)
    )
    return found.ties.difference(*wrong)


def _first_with_indexer(model: torch.nn.Module) -> int:
    """The layers before it attend to all their keys."""
    found = (re.search(r"layers\.(\d+)\..*indexer", name) for name, _ in model.named_modules())
    return min((int(one[1]) for one in found if one), default=0)


def _layer_by_layer(
    reference: follow.Reference, sequences: list[Sequence], trace: Trace, sparse_from: int
) -> list[Distances]:
    """The last two are the logprobs and the choice of tokens."""
    blocks: dict[Block, tuple[Distances, Distances]] = {}
    head, greedy = Distances("the final norm and head"), Distances("the choice of tokens")
    first_sparse = _first_with_indexer(reference.model)
    for sequence in sequences:
        logits, found = follow.run(reference, sequence.inputs, trace)
        has_keys = False  # A layer without an indexer takes the keys of the one before.
        for depth, ((layer, part), one) in enumerate(found.items()):
            is_rounded = part == "MLP" and one.is_rounded
            if (layer, part) not in blocks:
                gain_limit = (_ROUNDED_MLP_GAIN_LIMIT if is_rounded else _GAIN_LIMIT) + reference.size_slack
                # A few keys more or less decide a single token's share, so only its median counts.
                keys = Distances(f"layer {layer}'s choice of keys", layer, strays=math.inf)
                blocks[layer, part] = keys, Distances(f"layer {layer}'s {part}", layer, gain_limit=gain_limit)
            keys, output = blocks[layer, part]
            for position, missed in one.missed_keys.items():
                keys.add(sequence, position, missed, _MISSED_KEYS)
            has_keys |= bool(one.missed_keys) and not one.has_spare_keys
            output.strays = _STRAY_ROUTES if one.is_routed else 0
            output.rerouted += len(one.rerouted)
            bits = min(trace.bits[layer, part], reference.bits((layer, part)))
            limit = (_ROUNDED_MLP_LIMITS if is_rounded else _BLOCK_LIMITS)[bits] + _DRIFT * math.sqrt(depth)
            may_choose_keys = part == "attention" and layer >= first_sparse
            for position in one.errors.keys() - _left_out(sequence, one):
                is_sparse = may_choose_keys and 0 < sparse_from <= position and not has_keys
                wider = limit + _SPARSE_LIMIT if is_sparse else limit
                output.add(sequence, position, one.errors[position], wider, one.gains[position])
        # There the reference may have followed another request, whose token took another expert.
        ambiguous = {position for one in found.values() for position in one.ambiguous}
        limit = _BLOCK_LIMITS[16] + _DRIFT * math.sqrt(len(found))
        _add_logprobs(head, greedy, sequence, logits, limit, ambiguous)
    return [*(part for pair in blocks.values() for part in pair if part.by_phase), head, greedy]


def _end_to_end(reference: follow.Reference, sequences: list[Sequence], bits: int) -> list[Distances]:
    """Only medians count, since a token that took another expert is far off in a healthy run too."""
    head, greedy = (Distances(name, strays=math.inf) for name in ("the logprobs", "the choice of tokens"))
    for sequence in sequences:
        _add_logprobs(head, greedy, sequence, reference.logits(sequence.inputs, None), _WHOLE_LIMITS[bits])
    return [head, greedy]


def compare(
    reference: follow.Reference, sequences: list[Sequence], trace: Trace | None, sparse_from: int, bits: int
) -> Comparison:
    """`bits` are those of the narrowest floats that the server's settings allow."""
    if not trace:
        return Comparison(reference.name, _end_to_end(reference, sequences, bits), is_by_layer=False)
    by_layer = _layer_by_layer(reference, sequences, trace, sparse_from)
    if by_layer[-2].score > 1:
        # If the reference comes nearer without the trace, its blocks do not end where the server's do.
        whole = _end_to_end(reference, sequences, min(bits, *trace.bits.values()))
        if whole[0].score <= 1 and 2 * whole[0].median_error < by_layer[-2].median_error:
            return Comparison(reference.name, whole, is_by_layer=False)
    return Comparison(reference.name, by_layer, is_by_layer=True)
