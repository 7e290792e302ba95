"""Patches on a CPU, for servers and scripts alike. None may hide what a probe might look for."""

import functools
from typing import Any

import torch

from vrepro_backends.emulation import device, memory_check, stand_in_patches
from vrepro_backends.emulation.patches import EVERYWHERE, WITHOUT_GPU, Function, limit_scheduler
from vrepro_backends.patching import PatchSet
from vrepro_backends.reference.protocol import CHUNK_TOKENS, is_tracing

PATCHES = PatchSet()
limit_scheduler(PATCHES, 512 << 20)
# Not before vLLM is there: torch's own modules should find no GPU while they load.
PATCHES.after_import("vllm.platforms.interface", "torch.cuda", "vLLM asks it about the GPU.")(
    lambda _: device.PROPERTIES.install()
)


@PATCHES.wrap(
    "vllm.distributed.parallel_state", "GroupCoordinator.__init__", "on ROCm it puts its tensors on `cuda`."
)
def group_on_cpu(initialize: Function) -> Function:
    @functools.wraps(initialize)
    def initialize_on_cpu(group: Any, *args: Any, **kwargs: Any) -> None:
        initialize(group, *args, **kwargs)
        group.device = torch.device("cpu")
        if group.device_communicator is not None:
            group.device_communicator.device = group.device

    return initialize_on_cpu


@PATCHES.wrap(
    "vllm.v1.core.sched.scheduler",
    "Scheduler.schedule",
    "during a comparison with transformers, a short prompt is to come in several chunks.",
    optional=True,
)
def in_short_chunks(schedule: Function) -> Function:
    @functools.wraps(schedule)
    def schedule_few(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        usual = scheduler.max_num_scheduled_tokens
        if is_tracing() and getattr(scheduler.scheduler_config, "enable_chunked_prefill", False):
            # A recurrent state is cached only where a chunk ends with a block.
            scheduler.max_num_scheduled_tokens = min(
                usual, max(CHUNK_TOKENS, scheduler.cache_config.block_size)
            )
        try:
            return schedule(scheduler, *args, **kwargs)
        finally:
            scheduler.max_num_scheduled_tokens = usual

    return schedule_few


@PATCHES.replace(
    "triton.runtime.interpreter",
    "InterpretedFunction.run",
    "Triton's interpreter is slow, wrong in bfloat16, and checks no address.",
)
def in_lockstep(*args: Any, **kwargs: Any) -> None:
    from vrepro_backends.emulation.interpreter.launch import (
        run,  # not sooner: the patch is made while Triton is being imported
    )

    run(*args, **kwargs)


def install() -> None:
    for patches in (EVERYWHERE, WITHOUT_GPU, stand_in_patches.IN_EVERY_PROCESS, PATCHES):
        patches.install()
    memory_check.install()
