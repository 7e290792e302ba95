"""RCCL, under vLLM's own communicator. It is made of `torch.distributed`: gloo, or a dry run's lone rank."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vrepro_backends import events

from .graphs import as_collective


def _as_bytes(tensor: Tensor) -> Tensor:
    """gloo moves no fp8."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def gathered(own: Tensor, sizes: list[int], group: Any) -> list[Tensor]:
    """Each rank's rows, of which it has as many as `sizes` says."""
    padded = _as_bytes(own).new_zeros(max(sizes), *own.shape[1:])
    padded[: len(own)] = _as_bytes(own)
    whole = padded.new_empty(len(sizes) * len(padded), *own.shape[1:])
    dist.all_gather_into_tensor(whole, padded, group=group)
    parts = whole.view(own.dtype).view(len(sizes), *padded.shape)
    return [part[:size] for part, size in zip(parts, sizes, strict=True)]


class Rccl:
    available, disabled, nccl_version = True, False, 0

    def __init__(self, group: Any, device: Any, library_path: str | None = None) -> None:
        self.group, self.device, self.rank, self.world_size = group, device, group.rank(), group.size()

    @as_collective
    def all_reduce(
        self,
        in_tensor: Tensor,
        out_tensor: Tensor | None = None,
        op: Any = dist.ReduceOp.SUM,
        stream: Any = None,
    ) -> Tensor:
        total = in_tensor.clone() if out_tensor is None else out_tensor.copy_(in_tensor)
        dist.all_reduce(total, op, self.group)
        return total

    @as_collective
    def all_gather(self, output_tensor: Tensor, input_tensor: Tensor, stream: Any = None) -> None:
        whole, own = (_as_bytes(one.view(-1)) for one in (output_tensor, input_tensor.contiguous()))
        dist.all_gather_into_tensor(whole, own, group=self.group)

    @as_collective
    def all_gatherv(
        self, output_tensor: Tensor, input_tensor: Tensor, sizes: list[int], stream: Any = None
    ) -> None:
        assert output_tensor.shape[0] == sum(sizes)
        for out, part in zip(
            output_tensor.split(sizes), gathered(input_tensor, sizes, self.group), strict=True
        ):
            out.copy_(part)

    @as_collective
    def reduce_scatter(self, output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        total = self.all_reduce(input_tensor, None, *args, **kwargs)
        output_tensor.copy_(total.reshape(self.world_size, *output_tensor.shape)[self.rank])

    @as_collective
    def reduce_scatterv(
        self, output_tensor: Tensor, input_tensor: Tensor, sizes: list[int], *args: Any, **kwargs: Any
    ) -> None:
        output_tensor.copy_(self.all_reduce(input_tensor, None, *args, **kwargs).split(sizes)[self.rank])

    @as_collective
    def all_to_all_single(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        stream: Any = None,
    ) -> None:
        dist.all_to_all_single(output_tensor, input_tensor, output_split_sizes, input_split_sizes, self.group)

    @as_collective
    def broadcast(self, tensor: Tensor, src: int, stream: Any = None) -> None:
        dist.broadcast(_as_bytes(tensor), group=self.group, group_src=src)

    @as_collective
    def send(self, tensor: Tensor, dst: int, stream: Any = None) -> None:
        dist.send(_as_bytes(tensor), group=self.group, group_dst=dst)

    @as_collective
    def recv(self, tensor: Tensor, src: int, stream: Any = None) -> None:
        dist.recv(_as_bytes(tensor), group=self.group, group_src=src)

    def bind_stream(self, stream: Any) -> contextlib.nullcontext:
        return contextlib.nullcontext()

    def destroy(self) -> None:
        """It holds nothing, and each call is done when it returns."""

    group_start = group_end = suspend = resume = destroy


def without_rccl(communicator: type) -> type:
    """A method that `Rccl` lacks then misses one of its attributes, which makes the run untestable."""
    return type(communicator.__name__, (Rccl, communicator), {"__module__": __name__})


def switch_off(communicator: Any, *args: Any, **kwargs: Any) -> None:
    name = type(communicator).__name__
    events.deviation(f"vLLM's {name} was off, since it shares memory between ranks; RCCL's path ran instead.")
    communicator.disabled, communicator._ptr = True, 0
