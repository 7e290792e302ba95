"""Counts what a step asks of the GPU, by op and by the line of the build that asks. None of it is a time."""

import contextlib
import linecache
import math
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

import torch

from ..memory_check.faults import package_path

# These hand a call on, so the line to name is their caller's.
_WRAPPERS = ("vllm._custom_ops", "vllm._aiter_ops", "vllm.triton_utils", "vllm.model_executor.custom_op")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear")
# These touch only the part of their first argument that the others name.
INDEXING = {"index", "index_select", "gather", "embedding", "take", "index_put_", "_index_put_impl_"}
INDEXING |= {"index_copy_", "index_fill_", "index_add_", "scatter_", "scatter_add_"}


class Site(NamedTuple):
    op: str
    code: CodeType
    line: int

    def as_fields(self) -> dict[str, object]:
        file = self.code.co_filename
        source = linecache.getline(file, self.line).strip()
        return {"op": self.op, "file": package_path(file), "line": self.line, "source": source}


Tally = Counter[tuple[Site, str]]
tally: Tally | None = None


@contextlib.contextmanager
def counted_in(counts: Tally | None) -> Iterator[None]:
    global tally
    before, tally = tally, counts
    try:
        yield
    finally:
        tally = before


def site_of(op: str) -> Site:
    frame = sys._getframe(1)
    while frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("vllm.", "transformers.")) and not module.startswith(_WRAPPERS):
            break
        frame = frame.f_back
    return Site(op, frame.f_code, frame.f_lineno)


def count(op: str, **amounts: int) -> None:
    # Another thread waits for the last step's output at any moment, which would not repeat.
    if tally is not None and threading.current_thread() is threading.main_thread():
        site = site_of(op)
        tally.update({(site, quantity): amount for quantity, amount in amounts.items() if amount})


def _items(tensor: torch.Tensor) -> int:
    """A broadcast axis is read once."""
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _is_weight(tensor: torch.Tensor) -> bool:
    return "is_weight" in vars(tensor.untyped_storage())


def _is_touched_in_part(tensor: torch.Tensor) -> bool:
    """The KV cache, and the stacked weights of experts."""
    return "is_cache" in vars(tensor.untyped_storage()) or (_is_weight(tensor) and tensor.dim() > 2)


def count_launch(op: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor], **more: int) -> None:
    """A kernel is taken to touch each tensor once, and to be a product if it is given a matrix of weights."""
    if tally is None:
        return
    table = inputs[0] if op in INDEXING else None
    touched = {
        id(one): one for one in (*inputs, *outputs) if one is not table and not _is_touched_in_part(one)
    }
    operations = sum(one.numel() for one in outputs if id(one) in touched and one.is_floating_point())
    rows = next((one for one in inputs if one.dim() > 1 and not _is_weight(one)), None)
    has_weights = any(one.dim() == 2 and _is_weight(one) for one in touched.values())
    if rows is not None and (op in _PRODUCTS or has_weights):
        operations *= 2 * rows.shape[-1]
    moved = sum(_items(tensor) * tensor.itemsize for tensor in touched.values())
    count(op, launches=1, bytes_moved=moved, operations=operations, **more)
