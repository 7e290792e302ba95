"""AITER's collectives between the GPUs of a node."""

import contextlib
import re
import sys
from typing import Any

import torch

from ..config import config
from ..device import work
from ..device.graphs import as_collective, as_kernel
from ..modes.dry.custom_ops import leave_to_fake
from ..rows import like, note_skipped, require
from .checks import read_in
from .table import AITER

_WORLD_SIZES = (2, 4, 6, 8)
_ALIGNMENT = 16
_MOST_BLOCKS = 80


@AITER.shapes()
def custom_all_reduce(communicator: Any, own: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return like(own)


@AITER.shapes()
def custom_fused_qknorm_ar(
    communicator: Any, qkv: torch.Tensor, q_weight: torch.Tensor, k_weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, ...]:
    widths = q_weight.shape[-1], k_weight.shape[-1]
    return tuple(like(qkv, len(qkv), width) for width in (*widths, qkv.shape[1] - sum(widths)))


@read_in("csrc/include/custom_all_reduce.cuh", "up to 0.1.16")
def _check_one_stage(own: torch.Tensor, use_1stage: bool) -> None:
    pin = re.match(r"v0\.1\.(\d+)", config().aiter_pin or "")
    if use_1stage and pin and int(pin[1]) <= 16 and own.shape[:-1].numel() > _MOST_BLOCKS:
        raise RuntimeError("Token number is too large for allreduce_fusion_kernel_1stage kernel")


class CustomAllreduce:
    fully_connected = True

    def __init__(self, group: Any, device: Any, max_size: int, **options: Any) -> None:
        self.world_size, self.max_size = group.size(), max_size
        self.enable_register_for_capturing = options.get("enable_register_for_capturing", True)
        self.disabled = self.world_size not in _WORLD_SIZES or config().mode != "dry"  # It computes nothing.
        if not self.disabled:  # It holds its input, and twice that between stages.
            self._pool = torch.empty(3 * max_size, dtype=torch.uint8, device=device)

    def should_custom_ar(self, own: torch.Tensor, *args: Any) -> bool:
        return own.is_contiguous() and not own.nbytes % _ALIGNMENT and own.nbytes <= self.max_size // 2

    def should_custom_ag(self, own: torch.Tensor, *args: Any) -> bool:
        return self.should_custom_ar(own) and own.nbytes * self.world_size <= self.max_size // 2

    should_custom_rs = should_custom_ar
    custom_all_reduce = as_kernel(custom_all_reduce, collectives=1)
    custom_fused_qknorm_ar = as_kernel(custom_fused_qknorm_ar, collectives=1)

    @as_collective
    def custom_all_gather(self, own: torch.Tensor, dim: int = 0) -> torch.Tensor:
        return torch.cat([own] * self.world_size, dim)

    all_gather_unreg = custom_all_gather

    @as_collective
    def custom_reduce_scatter(self, own: torch.Tensor, out: torch.Tensor, dim: int = 0) -> torch.Tensor:
        return out

    def capture(self) -> contextlib.nullcontext:
        return contextlib.nullcontext()

    def close(self) -> None:
        pass

    def custom_fused_ar_rms(
        self, own: torch.Tensor, *args: Any, use_1stage: bool = False, **kwargs: Any
    ) -> None:
        """vLLM calls the fused forms from ops that have a fake implementation."""
        _check_one_stage(own, use_1stage)
        note_skipped("aiter", "custom_fused_ar_rms")
        work.count("custom_fused_ar_rms", collectives=1)
        leave_to_fake(sys._getframe(1))
        require(False, "AITER's fused all-reduce outside such an op")

    custom_fused_ar_rms_quant = fused_ar_rms = fused_ar_rms_per_group_quant = custom_fused_ar_rms


AITER.constant("CustomAllreduce", CustomAllreduce, "aiter.dist.device_communicators.custom_all_reduce")
