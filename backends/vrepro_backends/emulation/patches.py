"""Patches that more than one way of running needs, in every process. None redirects an allocation."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.patching import PatchSet

from .emulation_errors import lacks_processor, reported_as_untestable

Function = Callable[..., Any]

# What the scheduler may hand out of a KV cache that is far larger than the host's memory.
_KV_BLOCKS_IN_USE = 1 << 17

EVERYWHERE = PatchSet()
WITHOUT_GPU = PatchSet()

EVERYWHERE.wrap(
    "vllm.v1.worker.worker_base",
    "WorkerWrapperBase.init_worker",
    "loading a worker, its plugins and its extension can need what has no stand-in.",
    optional=True,
)(reported_as_untestable())

EVERYWHERE.wrap(
    "vllm.multimodal.registry",
    "MultiModalRegistry._create_processing_info",
    "some models load their processor even to serve only text.",
    optional=True,
)(reported_as_untestable(lacks_processor))


@EVERYWHERE.wrap(
    "torch.distributed.rendezvous",
    "_create_c10d_store",
    "torch's TCP store listens on every address with no password, and asks DNS about loopback.",
)
def in_a_file(create_store: Function) -> Function:
    def create(host: str, port: int, rank: int, world_size: int, *args: Any, **options: Any) -> Any:
        folder = os.environ.get("VLLM_RPC_BASE_PATH")  # one run's own, so that no old file is met
        if host != "127.0.0.1" or not folder:
            return create_store(host, port, rank, world_size, *args, **options)
        return torch.distributed.FileStore(f"{folder}/store-{port}", world_size)

    return create


@EVERYWHERE.replace(
    "vllm.model_executor.models.registry",
    "_run_in_subprocess",
    "a child process only keeps the GPU uninitialized, at the price of importing everything again.",
)
def in_this_process(function: Function) -> Any:
    return function()


@WITHOUT_GPU.replace("triton.runtime.autotuner", "Autotuner._bench", "timing a kernel needs a GPU.")
def prefer_first_config(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[int]:
    return [tuner.configs.index(config)]


def _with_fewer_blocks(initialize: Function, most_bytes: float) -> Function:
    """Leave the cache and its reported size alone, but let the scheduler use only the start of it."""

    @functools.wraps(initialize)
    def initialize_scheduler(
        scheduler: Any, vllm_config: Any, kv_cache_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

        blocks, tensors = kv_cache_config.num_blocks, kv_cache_config.kv_cache_tensors
        cache = vllm_config.cache_config
        if tensors and not (cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override):
            longest_request = blocks / get_max_concurrency_for_kv_cache_config(vllm_config, kv_cache_config)
            affordable = blocks * most_bytes / max(tensor.size for tensor in tensors)
            usable = max(math.ceil(1.25 * longest_request) + 16, int(min(affordable, _KV_BLOCKS_IN_USE)))
            if usable < blocks:
                events.unchecked(
                    f"Only the first {usable:,} of the KV cache's {blocks:,} blocks were in use, to fit "
                    "the host's memory; --kv-cache-memory-bytes sets a size that is used whole."
                )
                kv_cache_config = dataclasses.replace(kv_cache_config, num_blocks=usable)
        initialize(scheduler, vllm_config, kv_cache_config, *args, **kwargs)

    return initialize_scheduler


def limit_scheduler(patches: PatchSet, most_bytes: float) -> None:
    """To `most_bytes` of the KV cache, or to what the longest request needs."""
    patches.wrap(
        "vllm.v1.core.sched.scheduler",
        "Scheduler.__init__",
        "it makes an object for each of millions of blocks, and in time touches them all.",
    )(functools.partial(_with_fewer_blocks, most_bytes=most_bytes))
