"""vLLM's compiled ops that give a second tensor over the same memory."""

import torch

from ..config import config
from ..device.memory import borrowed
from .table import OPS


@OPS.computes("_C", shape=lambda tensor: tensor.detach())
def weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """It does not keep the memory alive, so that graphs can share a pool."""
    return borrowed(tensor)


@OPS.computes("_C", shape=lambda tensor: tensor.detach())
def get_cuda_view_from_cpu_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The GPU reaches pinned memory at the host's own address."""
    if config().mode == "cpu":
        return tensor.detach()
    device = torch.device("cuda", torch.cuda.current_device())
    if not tensor.numel():
        return torch.empty_like(tensor, device=device)
    pinned = tensor.pin_memory()
    view = borrowed(pinned, device)
    vars(view.untyped_storage())["owner"] = pinned
    return view
