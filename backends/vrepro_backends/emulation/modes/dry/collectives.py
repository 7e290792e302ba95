"""The other ranks. They hold what this one holds, and nothing is ever sent to them."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.patching import PatchSet

PATCHES = PatchSet()
_REASON = "one process stands for a rank, and the others are not there."
_COMMUNICATORS = "vllm.distributed.device_communicators"
_DONE = SimpleNamespace(wait=lambda *args: True, is_completed=lambda: True)


def _nothing(*args: Any, **kwargs: Any) -> Any:
    return _DONE


def _gather(outputs: list[torch.Tensor], own: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    for output in outputs:
        output.copy_(own)
    return _DONE


def _gather_into(output: torch.Tensor, own: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if own.numel():
        output.view(-1, *own.shape).copy_(own)
    return _DONE


def _gather_objects(outputs: list[Any], own: Any, *args: Any, **kwargs: Any) -> None:
    outputs[:] = [own] * len(outputs)


_COLLECTIVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("all_reduce", "barrier", "broadcast", "broadcast_object_list", "reduce", "gather"), _nothing
    ),
    **dict.fromkeys(
        ("send", "recv", "isend", "irecv", "reduce_scatter_tensor", "all_to_all_single"), _nothing
    ),
    "all_gather": _gather,
    "all_gather_into_tensor": _gather_into,
    "all_gather_object": _gather_objects,
}
for _name, _function in _COLLECTIVES.items():
    PATCHES.replace("torch.distributed", _name, _REASON)(_function)


@PATCHES.wrap("torch.distributed", "init_process_group", _REASON)
def alone(initialize: Callable[..., None]) -> Callable[..., None]:
    def initialize_alone(*args: Any, rank: int, world_size: int, **kwargs: Any) -> None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        initialize("fake", store=FakeStore(), rank=rank, world_size=world_size)

    return initialize_alone


@PATCHES.wrap("torch.distributed", "new_group", _REASON)
def without_backend(new_group: Callable[..., Any]) -> Callable[..., Any]:
    return lambda ranks=None, *args, **kwargs: new_group(ranks, backend="fake")


@PATCHES.replace("vllm.distributed.parallel_state", "in_the_same_node_as", _REASON)
def all_on_this_node(group: Any, source_rank: int = 0) -> list[bool]:
    return [True] * group.size()


PATCHES.replace(f"{_COMMUNICATORS}.shm_broadcast", "MessageQueue.create_from_process_group", _REASON)(
    staticmethod(lambda *args, **kwargs: None)
)


@PATCHES.wrap(f"{_COMMUNICATORS}.pynccl", "PyNcclCommunicator", _REASON)
def without_rccl(communicator: type) -> type:
    def initialize(self: Any, group: Any, device: Any, *args: Any, **kwargs: Any) -> None:
        vars(self).update(group=group, device=device, rank=group.rank(), world_size=group.size())
        vars(self).update(available=True, disabled=False, nccl_version=0)

    def all_reduce(
        self: Any, own: torch.Tensor, out_tensor: Any = None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        return own.clone() if out_tensor is None else out_tensor.copy_(own)

    methods = {
        name: _nothing for name, member in vars(communicator).items() if callable(member) and name[0] != "_"
    }
    methods |= {
        "__init__": initialize,
        "all_reduce": all_reduce,
        "all_gather": lambda self, *args: _gather_into(*args),
    }
    return type(communicator.__name__, (communicator,), methods)


def _switched_off(name: str, communicator: Any, *args: Any, **kwargs: Any) -> None:
    events.deviation(f"vLLM's {name} was off, since it shares memory between ranks; RCCL's path ran instead.")
    communicator.disabled, communicator._ptr = True, 0


for _module, _name in (("custom_all_reduce", "CustomAllreduce"), ("quick_all_reduce", "QuickAllReduce")):
    PATCHES.replace(f"{_COMMUNICATORS}.{_module}", f"{_name}.__init__", _REASON)(
        functools.partialmethod(
            lambda communicator, name, *args, **kwargs: _switched_off(name, communicator), _name
        )
    )
