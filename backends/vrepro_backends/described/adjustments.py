"""Small replacements that the patch table names. Each takes the original and returns what to use instead."""

import contextlib
import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vrepro_backends import events, late_compiles

# What the scheduler may hand out of a KV cache that is far larger than the host's memory.
_KV_BYTES_IN_USE = 512 << 20
_KV_BLOCKS_IN_USE = 1 << 17
_SMALLEST_KERNEL_TOP_K = 512

Function = Callable[..., Any]

watch_compiles = late_compiles.watch


def in_this_process(_: Function) -> Function:
    return lambda function: function()


def in_a_file(create_store: Function) -> Function:
    def create(host: str, port: int, rank: int, world_size: int, *args: Any, **options: Any) -> Any:
        folder = os.environ.get("VLLM_RPC_BASE_PATH")  # one run's own, so that no old file is met
        if host != "127.0.0.1" or not folder:
            return create_store(host, port, rank, world_size, *args, **options)
        return torch.distributed.FileStore(f"{folder}/store-{port}", world_size)

    return create


def group_on_cpu(initialize: Function) -> Function:
    @functools.wraps(initialize)
    def initialize_on_cpu(group: Any, *args: Any, **kwargs: Any) -> None:
        initialize(group, *args, **kwargs)
        group.device = torch.device("cpu")
        if group.device_communicator is not None:
            group.device_communicator.device = group.device

    return initialize_on_cpu


class _CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def allocating_on_cpu(function: Function) -> Function:
    @functools.wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        with _CudaMeansCpu():
            return function(*args, **kwargs)

    return redirected


def true_for_vllm(is_cuda: Any) -> property:
    def as_asked(tensor: torch.Tensor) -> bool:
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return tensor.is_cpu if asker.startswith("vllm.") else is_cuda.__get__(tensor)

    return property(as_asked)


def for_any_top_k(resolve: Function) -> Function:
    @functools.wraps(resolve)
    def resolve_any(selector: Any, logits: torch.Tensor, top_k: int, *args: Any) -> str:
        return resolve(selector, logits, max(top_k, _SMALLEST_KERNEL_TOP_K), *args)

    return resolve_any


def never(_: Function) -> Function:
    return lambda *args, **kwargs: False


def off(_: bool) -> bool:
    return False


def no_context(_: Function) -> Function:
    return lambda *args, **kwargs: contextlib.nullcontext()


def first_config(_: Function) -> Function:
    return lambda tuner, *args, config, **kwargs: [tuner.configs.index(config)]


def in_lockstep(_: Function) -> Function:
    def launch(*args: Any, **kwargs: Any) -> None:
        from .lockstep.launch import run  # not yet: Triton itself is still being imported

        run(*args, **kwargs)

    return launch


def shared_buffer(_: Function) -> Function:
    def initialize(buffer: Any, size: Any, dtype: torch.dtype) -> None:
        buffer.cpu = torch.zeros(size, dtype=dtype, device="cpu")
        buffer.np = buffer.cpu.numpy()
        setattr(buffer, "_uva" if hasattr(type(buffer), "uva") else "uva", buffer.cpu)

    return initialize


def with_fewer_blocks(initialize: Function) -> Function:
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
            affordable = blocks * _KV_BYTES_IN_USE // max(tensor.size for tensor in tensors)
            usable = max(math.ceil(1.25 * longest_request) + 16, min(affordable, _KV_BLOCKS_IN_USE))
            if usable < blocks:
                events.unchecked(
                    f"Only the first {usable:,} of the KV cache's {blocks:,} blocks were in use, to fit "
                    "the host's memory; --kv-cache-memory-bytes sets a size that is used whole."
                )
                kv_cache_config = dataclasses.replace(kv_cache_config, num_blocks=usable)
        initialize(scheduler, vllm_config, kv_cache_config, *args, **kwargs)

    return initialize_scheduler
