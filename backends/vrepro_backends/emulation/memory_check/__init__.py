"""Finds the memory faults that come from a wrong index, which a CPU computes just as a GPU does.

`interpreter.bounds` checks Triton kernels against `allocations`, stand-ins check their own `indices`,
and `overwrites` watches which token each cache slot holds. All of them report through `faults`.
"""

import os

from vrepro_backends.patching import PatchSet

ENABLED = os.environ.get("VREPRO_MEMORY_CHECK") != "0" and os.environ.get("VREPRO_DEVICE") != "cuda"
PATCHES = PatchSet()


def install() -> None:
    from . import allocations, overwrites  # noqa: F401 - they add to PATCHES

    if ENABLED:
        PATCHES.install()
