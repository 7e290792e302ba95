"""vLLM's compiled ops that give a second tensor over the same memory."""

import torch

from ..config import config
from .table import OPS


def _over_memory_of(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    owned = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(owned.data_ptr(), device, owned.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=device)
    return view.set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


@OPS.computes("_C", shape=lambda tensor: tensor.detach())
def weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """It does not keep the memory alive, so that graphs can share a pool."""
    return _over_memory_of(tensor, tensor.device)


@OPS.computes("_C", shape=lambda tensor: tensor.detach())
def get_cuda_view_from_cpu_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The GPU reaches pinned memory at the host's own address."""
    if config().mode == "cpu":
        return tensor.detach()
    device = torch.device("cuda", torch.cuda.current_device())
    if not tensor.numel():
        return torch.empty_like(tensor, device=device)
    pinned = tensor.pin_memory()
    view = _over_memory_of(pinned, device)
    vars(view.untyped_storage())["owner"] = pinned
    return view
