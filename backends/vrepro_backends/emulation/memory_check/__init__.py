"""Finds the memory faults that come from a wrong index, which a CPU computes just as a GPU does.

`interpreter.bounds` checks Triton kernels against `allocations`, stand-ins check their own `indices`,
and `overwrites` watches which token each cache slot holds. All of them report through `faults`.
"""

from ..config import config

ENABLED = config().memory_check and config().mode != "cuda"
