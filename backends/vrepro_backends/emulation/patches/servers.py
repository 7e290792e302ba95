"""Patches of vLLM's processes, its scheduler and its launches."""

import contextlib
import dataclasses
import math
import os
import socket
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.patching import Function, change
from vrepro_backends.reference.protocol import CHUNK_TOKENS, is_tracing

from ..config import config, described_gpu
from ..inventions import caller, module_of, note_guess

# What the scheduler may hand out of a KV cache that is far larger than the host's memory.
_KV_BLOCKS_IN_USE, _KV_BYTES_IN_USE = 1 << 17, 512 << 20
_LOOPBACK = "127.0.0.1"
_AMD_LAUNCH_OPTIONS = {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}


class _FileStore(torch.distributed.FileStore):
    """It is known by the port at which a TCP store would listen, and holds a free one if it is given none."""

    def __init__(self, folder: str, port: int, world_size: int) -> None:
        self._socket = socket.socket()
        if not port:
            self._socket.bind((_LOOPBACK, 0))
        self.port = port or self._socket.getsockname()[1]
        super().__init__(f"{folder}/store-{self.port}", world_size)


def _file_store(host: str, port: int, world_size: int) -> Any:
    folder = os.environ.get("VLLM_RPC_BASE_PATH")  # one run's own, so that no old file is met
    return _FileStore(folder, port, world_size) if host == _LOOPBACK and folder else None


def store_in_a_file(
    create: Function, host: str, port: int, rank: int, ranks: int, *args: Any, **kwargs: Any
) -> Any:
    return _file_store(host, port, ranks) or create(host, port, rank, ranks, *args, **kwargs)


def open_store(host_name: str, port: int, **options: Any) -> Any:
    store = _file_store(host_name, port, options.get("world_size") or -1)
    return store or torch.distributed.TCPStore(host_name, port, **options)


def in_this_process(function: Function) -> Any:
    return function()


def no_context(*args: Any, **kwargs: Any) -> contextlib.nullcontext:
    return contextlib.nullcontext()


@staticmethod  # type: ignore[misc]
def one_rank(vllm_config: Any) -> type:
    from ..modes.dry.executor import Executor

    return Executor


def group_on_cpu(initialize: Function, group: Any, *args: Any, **kwargs: Any) -> None:
    initialize(group, *args, **kwargs)
    for owner in filter(None, (group, group.device_communicator)):
        change(owner, "device", torch.device("cpu"), "the GPU's memory is the host's.")


def with_fewer_blocks(
    initialize: Function, scheduler: Any, vllm_config: Any, kv_cache_config: Any, *args: Any, **kwargs: Any
) -> None:
    """Leave the cache and its reported size alone, but let the scheduler use only the start of it."""
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    blocks, tensors = kv_cache_config.num_blocks, kv_cache_config.kv_cache_tensors
    cache = vllm_config.cache_config
    if kv_cache_config.kv_cache_groups and not (cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override):
        longest_request = blocks / get_max_concurrency_for_kv_cache_config(vllm_config, kv_cache_config)
        most_bytes = math.inf if config().mode == "dry" else _KV_BYTES_IN_USE  # A dry run touches no page.
        # From 0.36.0 on the scheduler is told of no tensors, and the cache takes about all of the GPU.
        size = max((tensor.size for tensor in tensors), default=described_gpu().memory_bytes)
        affordable = blocks * most_bytes / size
        usable = max(math.ceil(1.25 * longest_request) + 16, int(min(affordable, _KV_BLOCKS_IN_USE)))
        if usable < blocks:
            events.unchecked(
                f"Only the first {usable:,} of the KV cache's {blocks:,} blocks were in use, to fit "
                "the host's memory; --kv-cache-memory-bytes sets a size that is used whole."
            )
            kv_cache_config = dataclasses.replace(kv_cache_config, num_blocks=usable)
    initialize(scheduler, vllm_config, kv_cache_config, *args, **kwargs)


def in_short_chunks(schedule: Function, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    usual = scheduler.max_num_scheduled_tokens
    if is_tracing() and getattr(scheduler.scheduler_config, "enable_chunked_prefill", False):
        # A recurrent state is cached only where a chunk ends with a block.
        scheduler.max_num_scheduled_tokens = min(usual, max(CHUNK_TOKENS, scheduler.cache_config.block_size))
    try:
        return schedule(scheduler, *args, **kwargs)
    finally:
        scheduler.max_num_scheduled_tokens = usual


def only_outer_blocks(zero: Function, zeroer: Any, block_ids: list[int], *args: Any, **kwargs: Any) -> None:
    """If the lowest and the highest block are in bounds, so are those between."""
    ordered = sorted(block_ids)
    zero(zeroer, ordered[:1] + ordered[1:][-1:], *args, **kwargs)


def prefer_first_config(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[int]:
    return [tuner.configs.index(config)]


def in_lockstep(*args: Any, **kwargs: Any) -> None:
    from ..interpreter.launch import run  # not sooner: the patch is made while Triton is being imported

    run(*args, **kwargs)


def with_constexprs(interpreter: Any) -> None:
    def constexprs(kernel: Any) -> list[int]:
        from triton.runtime.jit import JITFunction

        return JITFunction(kernel.fn).constexprs

    interpreter.InterpretedFunction.constexprs = property(constexprs)


def without_amd_options(run: Function, kernel: Any, /, *args: Any, **options: Any) -> Any:
    for name in _AMD_LAUNCH_OPTIONS.intersection(options).difference(kernel.arg_names):
        del options[name]
    return run(kernel, *args, **options)


def note_compile(compile: Function, *args: Any, **kwargs: Any) -> Any:
    """A script or a test that compiles by itself means to see what the compiler does."""
    if not config().compile and module_of(caller()).startswith(("test", "__main__")):
        note_guess("what torch.compile does (nothing, without VREPRO_TORCH_COMPILE=1)")
    return compile(*args, **kwargs)
