"""Patches on an NVIDIA GPU. torch tells the truth about it, as Triton and Inductor need."""

from vrepro_backends import late_compiles
from vrepro_backends.patching import PatchSet

from .. import stand_in_patches
from ..patches import EVERYWHERE
from . import views  # noqa: F401 - it declares two more compiled ops

PATCHES = PatchSet()
PATCHES.replace(
    "vllm.model_executor.warmup.jit_warmup_tilelang_helper",
    "VllmTileLangJitKernel.compile",
    "warm-up compiles TileLang's kernels even where torch takes their place.",
)(stand_in_patches.never)


def install() -> None:
    for patches in (
        EVERYWHERE,
        stand_in_patches.IN_EVERY_PROCESS,
        stand_in_patches.IN_MODELS,
        late_compiles.PATCHES,
        PATCHES,
    ):
        patches.install()
