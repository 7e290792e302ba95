"""Patches on an NVIDIA GPU. torch tells the truth about it, as Triton and Inductor need."""

import functools
from typing import Any

from vrepro_backends import late_compiles
from vrepro_backends.emulation import stand_in_patches
from vrepro_backends.emulation.patches import EVERYWHERE, Function
from vrepro_backends.patching import PatchSet

from . import views  # noqa: F401 - it declares two more compiled ops

AMD_LAUNCH_OPTIONS = {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}

PATCHES = PatchSet()
PATCHES.replace(
    "vllm.model_executor.warmup.jit_warmup_tilelang_helper",
    "VllmTileLangJitKernel.compile",
    "warm-up compiles TileLang's kernels even where torch takes their place.",
)(lambda *args, **kwargs: False)


@PATCHES.wrap(
    "triton.runtime.jit", "JITFunction.run", "vLLM passes launch options that only the AMD compiler knows."
)
def without_amd_options(run: Function) -> Function:
    @functools.wraps(run)
    def run_on_nvidia(kernel: Any, /, *args: Any, **options: Any) -> Any:
        for name in AMD_LAUNCH_OPTIONS.intersection(options).difference(kernel.arg_names):
            del options[name]
        return run(kernel, *args, **options)

    return run_on_nvidia


def install() -> None:
    for patches in (
        EVERYWHERE,
        stand_in_patches.IN_EVERY_PROCESS,
        stand_in_patches.IN_MODELS,
        late_compiles.PATCHES,
        PATCHES,
    ):
        patches.install()
