"""Lets AITER's Triton kernels run on an NVIDIA GPU, for the benchmarks that compare with them."""

import functools
import importlib
import os
import sys
from types import SimpleNamespace
from typing import Any

import torch
import triton

AMD_LAUNCH_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")


@functools.cache
def fit_aiter_to_nvidia() -> None:
    """Its kernels stay as they are. This replaces what asks ROCm for the GPU, or tunes for it."""
    os.environ["AITER_TRITON_ONLY"] = "1"
    chip = SimpleNamespace(get_gfx=lambda: "none")
    sys.modules["aiter.jit.utils.chip_info"] = chip
    dtypes = SimpleNamespace(
        fp8=torch.float8_e4m3fn, bf16=torch.bfloat16, fp16=torch.float16, fp32=torch.float32
    )
    importlib.import_module("aiter").dtypes = sys.modules["aiter.utility.dtypes"] = dtypes
    run = triton.JITFunction.run

    def without_amd_options(kernel: Any, *args: Any, **options: Any) -> Any:
        foreign = set(AMD_LAUNCH_OPTIONS) - set(kernel.arg_names)
        return run(kernel, *args, **{name: value for name, value in options.items() if name not in foreign})

    triton.JITFunction.run = without_amd_options
