"""For probes: short scripts that run one piece of a vLLM build, with no server. See docs/probes.md.

Import this before vLLM. From then on, an error that shows only that the script does not fit the
build ends it with exit code 125, untestable, and a failed `assert` is the script's finding.
"""

from . import outcome
from .calls import aiter_calls
from .devices import device, stray_tensors
from .memory import kv_cache_cost
from .miniatures import config
from .outcome import setting_up, untestable
from .rank import layer, one_rank, one_step

__all__ = [
    "aiter_calls",
    "config",
    "device",
    "kv_cache_cost",
    "layer",
    "one_rank",
    "one_step",
    "setting_up",
    "stray_tensors",
    "untestable",
]

outcome.judge_uncaught_errors()
