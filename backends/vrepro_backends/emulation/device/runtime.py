"""HIP's runtime, as torch and vLLM call it, and vLLM's native sleep-mode allocator. Each rank has GPU 0."""

import contextlib
import ctypes
import enum
import mmap
import sys
from collections.abc import Callable
from typing import Any

import torch

from vrepro_backends import events
from vrepro_backends.gpus import GPUS_IN_NODE

from ..config import config
from ..inventions import module_of
from . import memory, placement, streams

Status = enum.IntEnum("Status", "success", start=0)
_libc = ctypes.CDLL(None)


def synchronize(device: Any = None) -> None:
    """Nothing is ever pending."""
    streams.wait_on_host()


def set_device(device: Any) -> None:
    """Every rank is on the one CPU."""


def current_device() -> int:
    return 0


def device_count() -> int:
    return GPUS_IN_NODE


def is_available() -> bool:
    """Only for pytest's fixtures, which set the device up. torch's own modules would start its driver."""
    return module_of(sys._getframe(1)).endswith("conftest")


def _lazy_init() -> None:
    """There is no driver to start."""


def range_push(*label: str) -> int:
    """No profiler listens."""
    return 0


class device(contextlib.nullcontext):
    pass


set_device_index, current_device_index, device_index, range_pop = (
    set_device,
    current_device,
    device,
    range_push,
)


def copy(destination: int, source: int, size: int) -> None:
    """A dry run's large tensors hold no values, and a copy would touch their pages."""
    if config().mode != "dry":
        ctypes.memmove(destination, source, size)


def clear(address: int, size: int) -> None:
    """Zero the memory. Its whole pages go back to the host, so that a cache of any size can be cleared."""
    if config().mode == "dry":
        return
    head = min(size, -address % mmap.PAGESIZE)
    pages = (size - head) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.memset(address, 0, head)
    _libc.madvise(ctypes.c_void_p(address + head), ctypes.c_size_t(pages), mmap.MADV_DONTNEED)
    ctypes.memset(address + head + pages, 0, size - head - pages)


class Runtime:
    """In the place of vLLM's binding of the runtime's library, and of torch's."""

    _host_buffers: dict[int, torch.UntypedStorage] = {}

    def __init__(self, so_file: str | None = None) -> None:
        pass

    def cudaMemcpy(self, destination: int, source: int, size: int) -> None:
        copy(destination, source, size)

    def cudaMemset(self, address: int, value: int, size: int) -> None:
        if value:
            raise events.untestable("vrepro cannot emulate hipMemset with another value than 0.")
        clear(address, size)

    def cudaHostRegister(self, address: int, size: int, flags: int = 0) -> Status:
        placement.registered[address] = size
        return Status.success

    def cudaHostUnregister(self, address: int) -> Status:
        placement.registered.pop(address, None)
        return Status.success

    def cudaHostAlloc(self, size: int, flags: int = 0) -> tuple[int, Status]:
        storage = memory.untouched_pages(size, huge=False)
        self._host_buffers[storage.data_ptr()] = storage
        return storage.data_ptr(), self.cudaHostRegister(storage.data_ptr(), size)

    def cudaFreeHost(self, address: int) -> Status:
        del self._host_buffers[address]
        return self.cudaHostUnregister(address)

    def cudaGetLastError(self) -> Status:
        return Status.success


cudart = Runtime


# The rest is the extension module `vllm.cumem_allocator`.


def init_module(on_malloc: Callable[[memory.Handle], None], on_free: Callable[[int], memory.Handle]) -> None:
    events.unchecked("Sleep mode managed only the larger tensors, so small ones kept their values in sleep.")
    memory.CUDAPluggableAllocator.on_malloc, memory.CUDAPluggableAllocator.on_free = on_malloc, on_free


def python_create_and_map(device: int, size: int, address: int, mapping: Any) -> None:
    memory.ledger.map(address, size)


def python_unmap_and_release(device: int, size: int, address: int, mapping: Any) -> None:
    memory.ledger.unmap(address)
    clear(address, size)
