"""The other ranks. They hold what this one holds, and nothing is ever sent to them."""

from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from vrepro_backends import events
from vrepro_backends.emulation import inventions
from vrepro_backends.emulation.device.graphs import as_collective
from vrepro_backends.patching import Function

from .tensors import INDEX_TYPES

_DONE = SimpleNamespace(wait=lambda *args, **kwargs: True, is_completed=lambda: True)


def init_process_group(initialize: Function, *args: Any, rank: int, world_size: int, **kwargs: Any) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    initialize("fake", store=FakeStore(), rank=rank, world_size=world_size)


def new_group(make: Function, ranks: list[int] | None = None, *args: Any, **kwargs: Any) -> Any:
    return make(ranks, backend="fake")


def in_the_same_node_as(group: Any, source_rank: int = 0) -> list[bool]:
    return [True] * group.size()


@staticmethod  # type: ignore[misc]
def create_from_process_group(*args: Any, **kwargs: Any) -> None:
    """Without this queue, vLLM broadcasts its objects through torch."""


def unchanged(*args: Any, **kwargs: Any) -> Any:
    """What this rank would receive is taken to be what it holds."""
    return _DONE


@as_collective
def all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, **kwargs: Any) -> Any:
    """vLLM also gathers counts by a sum, in which each rank fills in only its own column."""
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    if op == dist.ReduceOp.SUM and tensor.dtype in INDEX_TYPES and tensor.shape[-1:] == (ranks,):
        own = tensor[..., rank, None].clone()
        if own.count_nonzero() == tensor.count_nonzero():
            tensor.copy_(own)
    return _DONE


@as_collective
def all_gather(tensor_list: list[Tensor] | None, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    for output in tensor_list or ():
        output.copy_(tensor)
    return _DONE


@as_collective
def gather(tensor: Tensor, gather_list: list[Tensor] | None = None, *args: Any, **kwargs: Any) -> Any:
    return all_gather(gather_list, tensor)


@as_collective
def all_gather_into_tensor(output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input_tensor.numel():
        output_tensor.view(-1, *input_tensor.shape).copy_(input_tensor)
    return _DONE


@as_collective
def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: Any = None, group: Any = None, **kwargs: Any
) -> Any:
    output.copy_(input.reshape(dist.get_world_size(group), *output.shape)[dist.get_rank(group)])
    return _DONE


@as_collective
def all_to_all_single(output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if output.shape == input.shape:
        output.copy_(input)
    return _DONE


def batch_isend_irecv(operations: list[Any]) -> list[Any]:
    return [_DONE] * len(operations)


def all_gather_object(object_list: list[Any] | None, obj: Any, *args: Any, **kwargs: Any) -> None:
    if object_list:
        object_list[:] = [obj] * len(object_list)


def gather_object(obj: Any, object_gather_list: list[Any] | None = None, *args: Any, **kwargs: Any) -> None:
    all_gather_object(object_gather_list, obj)


def check_intermediate_tensors(*args: Any, **kwargs: Any) -> None:
    """Stages differ, so this one's own inputs cannot stand for those of the next."""
    events.unchecked("What this pipeline stage sends was not compared with what the next one expects.")


def broadcast_object(broadcast: Function, group: Any, obj: Any = None, src: int = 0) -> Any:
    """torch is not shown a receiver's own object, which is the best answer that there is."""
    broadcast(group, obj, src)
    if obj is None and group.rank_in_group != src:
        inventions.note_guess("an object that another rank sends")
    return obj
