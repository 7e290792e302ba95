"""What the machine shows during a run: memory over time, and the kernel's GPU messages."""

import contextlib
import os
import re
import threading
import time
from typing import Self

import psutil

from vrepro.gpus import gpu_memory
from vrepro.node.health.hardware import GpuAllocation
from vrepro.node.job.channel import Channel

_EVERY_SECONDS = 2
_KERNEL_MESSAGE = re.compile(rb"amdgpu|amdkfd|\bkfd\b|NVRM|[Oo]ut of memory|oom-kill")


class Monitors:
    def __init__(self, allocation: GpuAllocation, channel: Channel, suffix: str = "") -> None:
        self._suffix = suffix  # of the files' names
        self._allocation = allocation
        self._channel = channel
        self._started = time.monotonic()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._kernel_log: int | None = None
        with contextlib.suppress(OSError):  # often only root may read it
            self._kernel_log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._kernel_log, 0, os.SEEK_END)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._copy_kernel_messages()
        if self._kernel_log is not None:
            os.close(self._kernel_log)

    def _watch(self) -> None:
        while not self._done.wait(_EVERY_SECONDS):
            resident = 0
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    resident += process.memory_info().rss
            seconds = round(time.monotonic() - self._started, 1)
            gpus = gpu_memory(self._allocation.gpus.vendor, self._allocation.ids)
            sample = {
                "seconds": seconds,
                "host_rss_mib": resident >> 20,
                "gpu_mib": {name: memory.used_mib for name, memory in gpus.items()},
            }
            self._channel.record(f"memory{self._suffix}.jsonl", sample)
            self._copy_kernel_messages()

    def _copy_kernel_messages(self) -> None:
        with contextlib.suppress(OSError):  # a read that would block ends the loop
            while self._kernel_log is not None and (entry := os.read(self._kernel_log, 8192)):
                if _KERNEL_MESSAGE.search(entry):
                    message = entry.partition(b";")[2].decode(errors="replace")
                    self._channel.write(f"kernel{self._suffix}.log", message)
