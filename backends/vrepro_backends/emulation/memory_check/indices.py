"""For stand-ins. torch wraps a negative index and cuts a long slice short, where a kernel would stray."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ..config import config
from ..modes.dry.tensors import INDEX_TYPES, is_unknown, tensors_in
from . import ENABLED
from .faults import fault, summary

Check = TypeVar("Check", bound=Callable[..., Any])


def _directly(check: Check) -> Check:
    """A dry run's dispatch mode costs more than the check. It stays on where it must note a guessed index."""

    @functools.wraps(check)
    def run(*args: Any, **kwargs: Any) -> Any:
        if any(one.dtype in INDEX_TYPES and is_unknown(one) for one in tensors_in(args)):
            return check(*args, **kwargs)
        with torch._C._DisableTorchDispatch():
            return check(*args, **kwargs)

    return cast(Check, run) if config().mode == "dry" else check


@_directly
def inside(
    kernel: str, what: str, indices: torch.Tensor, limit: int, tensor: torch.Tensor, *, store: bool = False
) -> None:
    """Each of `indices`, which are `what` of `tensor`, must be from 0 to `limit - 1`."""
    if not (ENABLED and not indices.is_meta and indices.numel()):
        return
    lowest, highest = map(int, indices.aminmax())
    if lowest < 0:
        stray = f"{what} {lowest:,}, which is {-lowest:,} before the first"
    elif highest >= limit:
        stray = f"{what} {highest:,}, which is {highest - limit + 1:,} past the last"
    else:
        return
    access = "store" if store else "load"
    raise fault(
        f"Out-of-bounds {access} in {kernel}",
        [f"The {access} is of {stray} of the {limit:,} in a {summary(tensor)} tensor."],
    )


@_directly
def slots_to_write(
    kernel: str, slots: torch.Tensor, rows: torch.Tensor, cache: torch.Tensor, block_size: int
) -> None:
    """`rows[i]` goes to `slots[i]`. vLLM's kernels take every negative slot for padding."""
    if not ENABLED:
        return
    tokens = (slots >= 0).nonzero()[:, 0]
    inside(kernel, "token", tokens, len(rows), rows)
    inside(kernel, "slot", slots[tokens], len(cache) * block_size, cache, store=True)
    ordered, order = slots[tokens].sort(stable=True)
    for place in (ordered.diff() == 0).nonzero()[:, 0].tolist():
        first, second = tokens[order[place : place + 2]].tolist()
        # A dummy batch may write one token over and over, which loses nothing.
        if not torch.equal(*(rows[token].contiguous().view(torch.uint8) for token in (first, second))):
            raise fault(
                f"Two live tokens are written to one cache slot in {kernel}",
                [
                    f"Tokens {first:,} and {second:,} of the batch differ, and both go to slot "
                    f"{int(ordered[place]):,} of a {summary(cache)} tensor."
                ],
            )


@_directly
def blocks_to_read(
    kernel: str, block_table: torch.Tensor, lengths: torch.Tensor, cache: torch.Tensor, block_size: int
) -> None:
    """Row `i` of `block_table` is followed for `lengths[i]` tokens."""
    if not ENABLED:
        return
    counts = -(-lengths.flatten() // block_size)
    rows = (counts > 0).nonzero()[:, 0]
    inside(kernel, "row", rows, len(block_table), block_table)
    inside(kernel, "column", counts[rows] - 1, block_table.shape[1], block_table)
    width = int(counts.max()) if len(rows) else 0
    used = block_table[rows, :width][torch.arange(width, device=counts.device) < counts[rows, None]]
    inside(kernel, "block", used, len(cache), cache)


@_directly
def ranges(
    kernel: str, what: str, starts: torch.Tensor, ends: torch.Tensor, tensor: torch.Tensor, axis: int = 0
) -> None:
    """Each `[start, end)` that is not empty must lie along `axis` of `tensor`."""
    if ENABLED and not ends.is_meta:
        used = ends > starts
        inside(kernel, what, torch.cat([starts[used], ends[used] - 1]), tensor.shape[axis], tensor)


def room(kernel: str, rows: int, out: torch.Tensor) -> None:
    """The first `rows` rows of `out` are written."""
    if rows > len(out):
        inside(kernel, "row", torch.tensor([rows - 1]), len(out), out, store=True)


@_directly
def listed(kernel: str, indptr: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
    """The entries that the rows of a CSR table hold, which must not run past it."""
    if not ENABLED or len(indptr) < 2:
        return entries[:0]
    ranges(kernel, "entry", indptr[:-1], indptr[1:], entries)
    return entries[int(indptr[0]) : int(indptr.max())]
