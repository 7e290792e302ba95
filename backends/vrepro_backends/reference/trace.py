"""What the server's attention and MLP blocks took, chose and gave, as the check reads it."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .protocol import Block

ByBlock = dict[Block, torch.Tensor]


def block_input(args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    tensors = (one for one in (kwargs.get("hidden_states"), *args) if isinstance(one, torch.Tensor))
    return next((one for one in tensors if one.is_floating_point() and one.element_size() > 1), None)


def block_output(result: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    output = result[0] if isinstance(result, tuple) else result
    output = kwargs.get("output") if output is None else output
    return output if isinstance(output, torch.Tensor) else None


@dataclass
class Trace:
    """Each tensor has a row for each token that the server computed."""

    rows: dict[tuple[int, int], list[int]]
    """By position and token. Other requests and rejected drafts can share both, so there may be several."""
    outputs: ByBlock
    bits: dict[Block, int]
    largest_step: int
    inputs: ByBlock = field(default_factory=dict)
    experts: ByBlock = field(default_factory=dict)
    keys: ByBlock = field(default_factory=dict)
    has_padded_graph: bool = False


def _joined(ranks: list[torch.Tensor]) -> torch.Tensor:
    """Some models leave the sum over ranks to the next norm."""
    is_summed = all(torch.equal(ranks[0].nan_to_num(), other.nan_to_num()) for other in ranks)
    return ranks[0].float() if is_summed else torch.stack(ranks).float().sum(dim=0)


def _rows(step: dict[str, Any], kind: str, block: Block) -> torch.Tensor | None:
    """Without the padding. None unless there was a row for each token."""
    if (tensor := step.get(kind, {}).get(block)) is None:
        return None
    rows, padded = tensor.reshape(-1, tensor.shape[-1]), step["batch"]["positions"].shape[-1]
    return rows[: step["tokens"]] if len(rows) in (padded, step["tokens"]) else None


def _of_first_rank(steps: list[list[dict[str, Any]]], kind: str, blocks: Any) -> ByBlock:
    """A step that does not show a block's rows gives -1."""
    found = {}
    for block in blocks:
        parts = [_rows(ranks[0], kind, block) for ranks in steps]
        if known := [part for part in parts if part is not None]:
            width, blank = min(part.shape[1] for part in known), known[0].new_tensor(-1)
            found[block] = torch.cat(
                [
                    blank.expand(ranks[0]["tokens"], width) if part is None else part[:, :width]
                    for ranks, part in zip(steps, parts, strict=True)
                ]
            )
    return found


def read_trace(folder: Path) -> Trace | None:
    """None unless every step has each block's output for each token."""
    by_step = defaultdict(list)
    for file in sorted(folder.glob("*.pt")):
        by_step[file.name.partition(".")[0]].append(torch.load(file))
    most = max(map(len, by_step.values()), default=0)
    steps = [ranks for ranks in by_step.values() if len(ranks) == most]
    if not (steps and (blocks := steps[0][0]["bits"])):
        return None
    keys: list[tuple[int, int]] = []
    outputs, has_padded_graph = defaultdict(list), False
    for ranks in steps:
        first, count = ranks[0], ranks[0]["tokens"]
        positions, tokens = torch.atleast_2d(first["batch"]["positions"])[0], first["batch"]["input_ids"]
        keys += zip(positions[:count].tolist(), tokens[:count].tolist(), strict=True)
        has_padded_graph |= len(positions) > count and not first.get("is_eager")
        for block in blocks:
            parts = [part for rank in ranks if (part := _rows(rank, "outputs", block)) is not None]
            if len(parts) < len(ranks):
                return None
            outputs[block].append(_joined(parts))
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    inputs, experts, chosen = (_of_first_rank(steps, kind, blocks) for kind in ("inputs", "experts", "keys"))
    joined = {block: torch.cat(outputs[block]) for block in blocks}
    largest = max(ranks[0]["tokens"] for ranks in steps)
    return Trace(dict(rows), joined, blocks, largest, inputs, experts, chosen, has_padded_graph)
