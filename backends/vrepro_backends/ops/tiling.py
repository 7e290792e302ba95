"""How the references cut their work into pieces of bounded size."""

from collections.abc import Iterator

import torch

# A CPU is fastest while a tile stays in its cache; a GPU needs large tiles to hide its launches.
_CPU_TILE_BYTES = 4 << 20
_GPU_TILE_BYTES = 128 << 20


def tile_floats(device: torch.device) -> int:
    """How many fp32 values one temporary should hold."""
    return (_CPU_TILE_BYTES if device.type == "cpu" else _GPU_TILE_BYTES) // 4


def spans(stop: int, step: int, start: int = 0) -> Iterator[slice]:
    """Cover `range(start, stop)` with slices of `step` items, and at least one."""
    step = max(step, 1)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def is_captured(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def readable(tensor: torch.Tensor) -> bool:
    """Whether the host may look at the values: not while a graph is being captured, nor on `meta`."""
    return not (tensor.is_meta or is_captured(tensor))


def largest(values: torch.Tensor, limit: int) -> int:
    """A bound on `values` to skip work by: their maximum, or `limit` where they cannot be read."""
    if not readable(values):
        return limit
    return max(0, min(int(values.max()), limit)) if values.numel() else 0


def smallest(values: torch.Tensor) -> int:
    """The lower twin of `largest`, for values that are not negative."""
    return max(0, int(values.min())) if readable(values) and values.numel() else 0
