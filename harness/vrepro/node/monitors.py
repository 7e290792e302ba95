"""What the machine shows during a run: memory over time, and the kernel's GPU messages."""

import contextlib
import os
import re
import subprocess
import threading
import time
from pathlib import Path
from typing import Self

import psutil

from vrepro.gpus import amd_gpu_properties
from vrepro.node.channel import Channel
from vrepro.node.hardware import Grant

_EVERY_SECONDS = 2
_KERNEL_MESSAGE = re.compile(rb"amdgpu|amdkfd|\bkfd\b|NVRM|[Oo]ut of memory|oom-kill")


def gpu_memory_mib(grant: Grant, drm: Path = Path("/sys/class/drm")) -> dict[str, int]:
    """Memory in use on each granted GPU; empty where it cannot be read."""
    with contextlib.suppress(OSError, ValueError, LookupError, subprocess.SubprocessError):
        if grant.on_amd:
            minors = [card["drm_render_minor"] for card in amd_gpu_properties()]
            files = {
                name: drm / f"renderD{minors[int(name)]}/device/mem_info_vram_used" for name in grant.ids
            }
            return {name: int(file.read_text()) >> 20 for name, file in files.items()}
        if grant.ids:
            query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
            used = subprocess.check_output([*query, "--id=" + ",".join(grant.ids)], text=True, timeout=5)
            return dict(zip(grant.ids, map(int, used.split()), strict=True))
    return {}


class Monitors:
    def __init__(self, grant: Grant, channel: Channel) -> None:
        self._grant = grant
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
            sample = {
                "seconds": seconds,
                "host_rss_mib": resident >> 20,
                "gpu_mib": gpu_memory_mib(self._grant),
            }
            self._channel.record("memory.jsonl", sample)
            self._copy_kernel_messages()

    def _copy_kernel_messages(self) -> None:
        with contextlib.suppress(OSError):  # a read that would block ends the loop
            while self._kernel_log is not None and (entry := os.read(self._kernel_log, 8192)):
                if _KERNEL_MESSAGE.search(entry):
                    self._channel.write("kernel.log", entry.partition(b";")[2].decode(errors="replace"))
