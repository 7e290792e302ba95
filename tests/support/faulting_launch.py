"""Ends as a process does after a memory fault on ROCm: a driver's line, and an abort in a native thread.

It stands in for a GPU. The lines follow public reports and HIP's source; the dump of threads is Python's own.
"""

import ctypes
import os
import sys
import threading
import time

is_serialized = os.environ.get("AMD_SERIALIZE_KERNEL") == "3"


def launch(kernel):
    if os.environ.get("AMD_LOG_LEVEL") == "4":
        writer = f"[pid:{os.getpid()} tid: {threading.get_ident():#x}]"
        print(
            f":3:rocvirtual.cpp           :3351: 9529939547 us: {writer} ShaderName : {kernel}",
            file=sys.stderr,
        )


def report_fault():
    print(
        "Memory access fault by GPU node-2 (Agent handle: 0x1f82) on address 0x7a8a4b. Reason: Unknown.",
        file=sys.stderr,
    )
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)
    time.sleep(60)


def write_cache():
    launch("void vllm::reshape_and_cache_kernel<float, 16>(float const*, long)")
    if is_serialized:
        report_fault()


def step():
    launch("rms_norm_kernel")
    write_cache()
    launch("sample_kernel")
    report_fault()


if not (is_serialized and "race" in sys.argv):
    worker = threading.Thread(target=step)
    worker.start()
    worker.join()
