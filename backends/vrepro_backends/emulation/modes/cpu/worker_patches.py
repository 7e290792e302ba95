"""Patches on a CPU that wait until a worker is loaded."""

import functools
import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vrepro_backends.emulation import device, stand_in_patches
from vrepro_backends.emulation.patches import Function
from vrepro_backends.emulation.stand_ins import aiter_gemm, query_ops, stand_in, triton_ops
from vrepro_backends.patching import PatchSet

from . import matmul, memory

_IN_TORCH = PatchSet()
_IN_VLLM = PatchSet()
_IN_TORCH.replace(
    "torch", "_scaled_mm", "it is hipBLASLt's on ROCm, and a CPU's takes fewer kinds of scales."
)(stand_in()(aiter_gemm.scaled_mm))


@_IN_TORCH.wrap(
    "torch",
    "Tensor.is_cuda",
    "vLLM's kernel wrappers refuse, or take another path for, a tensor that is not on the GPU.",
)
def true_for_vllm(is_cuda: Any) -> property:
    def as_asked(tensor: torch.Tensor) -> bool:
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return tensor.is_cpu if asker.startswith("vllm.") else is_cuda.__get__(tensor)

    return property(as_asked)


class _CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


@_IN_VLLM.wrap(
    "vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe",
    "init_aiter_topK_meta_data",
    "it allocates on `cuda` whatever the model's device.",
)
def allocating_on_cpu(function: Function) -> Function:
    @functools.wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        with _CudaMeansCpu():
            return function(*args, **kwargs)

    return redirected


def install_in_torch() -> None:
    """Streams, memory figures and quick products, with vLLM itself left as it is."""
    for patches in (device.RUNTIME, memory.PATCHES, matmul.PATCHES, _IN_TORCH):
        patches.install()


def install() -> None:
    install_in_torch()
    for patches in (
        device.IN_VLLM,
        stand_in_patches.IN_MODELS,
        triton_ops.PATCHES,
        query_ops.PATCHES,
        _IN_VLLM,
    ):
        patches.install()
