"""How alike two runs' replies to the same requests are.

A matrix product of another shape rounds otherwise, and with random weights that soon changes a token. So
tokens must match only where shapes do. A prompt that a graph pads, and requests that share their batches
by chance, must have nearly the same logprobs up to the first token that differs. With fixed rounding
only chance is left, and `queued_requests.py` takes that out too.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from vrepro.store.folders import read_records

Reply = dict[str, Any]  # a line of requests.jsonl

GROUPS = {
    "same_shapes": ("prefill-cold", "fits-128", "fits-1024"),
    "padded": ("padded",),
    "concurrent": ("mixed", "cached-decode"),
    "queued": ("queued",),
}
# A mean, since rounding can send one token to another expert. Logits here are 0.016 apart in bf16.
LARGEST_MEAN_GAP = 0.03


@dataclass(frozen=True)
class Likeness:
    same: int
    replies: int
    mean_gap: float

    def __str__(self) -> str:
        return f"{self.same}/{self.replies} ±{self.mean_gap:.4f}"


def replies_in(run: Path) -> list[Reply]:
    return read_records(run / "requests.jsonl") + read_records(run / "step-queued.log")


def _logprob_gaps(ours: Reply, theirs: Reply) -> Iterator[float]:
    """Up to the first token that differs, and with it: a small gap there means that two nearly tied."""
    for place, (one, other) in enumerate(zip(ours["logprobs"], theirs["logprobs"], strict=True)):
        yield abs(one - other)
        if ours["token_ids"][place] != theirs["token_ids"][place]:
            return


def likeness(ours: Iterable[Reply], theirs: Iterable[Reply]) -> dict[str, Likeness]:
    """By group of steps."""
    own = {(reply["step"], reply["index"]): reply for reply in ours}
    pairs = [(own[reply["step"], reply["index"]], reply) for reply in theirs]
    found = {}
    for group, steps in GROUPS.items():
        chosen = [(one, other) for one, other in pairs if one["step"] in steps]
        if not chosen:
            continue
        same = sum(bool(one["token_ids"]) and one["token_ids"] == other["token_ids"] for one, other in chosen)
        found[group] = Likeness(
            same, len(chosen), fmean(gap for pair in chosen for gap in _logprob_gaps(*pair))
        )
    return found


def is_near(groups: dict[str, Likeness]) -> bool:
    return all(one.mean_gap <= LARGEST_MEAN_GAP for one in groups.values())


def is_alike(groups: dict[str, Likeness], *, exact: bool = False) -> bool:
    must_match = ("same_shapes", "padded", "queued") if exact else ("same_shapes",)
    matches = all(name in groups and groups[name].same == groups[name].replies for name in must_match)
    return matches and is_near(groups)
