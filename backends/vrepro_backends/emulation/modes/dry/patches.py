"""Patches of a dry run, in every process. Those that change torch wait for the worker."""

import contextlib
import math
from typing import Any

from vrepro_backends.emulation import device, flash_attn, memory_check
from vrepro_backends.emulation.patches import EVERYWHERE, WITHOUT_GPU, limit_scheduler
from vrepro_backends.patching import PatchSet

from . import model_specifics, native_ops, triton_kernels
from .aiter import real
from .model import serve_arguments, stand_in_errors

PATCHES = PatchSet()
limit_scheduler(PATCHES, math.inf)  # no page of the cache is touched


@PATCHES.after_import("vllm.platforms.interface", "torch.ops._C", "the build's compiled ops are for a GPU.")
def before_vllm_loads(_: object) -> None:
    device.PROPERTIES.install()
    native_ops.register()


@PATCHES.replace("vllm.v1.executor.abstract", "Executor.get_class", "one process stands for a rank.")  # type: ignore[misc]
@staticmethod
def one_rank(vllm_config: Any) -> type:
    from .executor import Executor

    return Executor


def _with_flash_attn() -> contextlib.AbstractContextManager[None]:
    from .aiter.attention import flash_attn_varlen_func

    return flash_attn.importable(flash_attn_varlen_func)


for _module in flash_attn.IMPORTERS:
    PATCHES.during_import(_module, _with_flash_attn, flash_attn.REASON)


def install() -> None:
    for owner in (triton_kernels, model_specifics, serve_arguments, stand_in_errors):
        owner.PATCHES.install()
    for patches in (EVERYWHERE, WITHOUT_GPU, PATCHES):
        patches.install()
    memory_check.install()
    real.install()
