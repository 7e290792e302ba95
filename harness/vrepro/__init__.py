"""A regression-reproduction harness for vLLM on AMD GPUs. It never imports torch or vLLM.

docs/python.md describes the functions here. They load on first use, to keep `--help` quick.
"""

import importlib
from typing import TYPE_CHECKING

from vrepro.errors import InputError, Origin, UntestableError
from vrepro.options import Options

if TYPE_CHECKING:
    from vrepro.api.gate import gate
    from vrepro.api.logs import Explanation, explain
    from vrepro.api.runs import Comparison, compare, run
    from vrepro.api.searches import SweepResult, bisect, matrix, minimize, sweep
    from vrepro.api.triage import triage
    from vrepro.records import Failure, Phase, Result
    from vrepro.search.bisect.result import BisectResult
    from vrepro.search.matrix.table import Matrix
    from vrepro.search.minimize.reduction import Minimized
    from vrepro.search.triage.result import Triage

__version__ = "0.2.0"
__all__ = [
    "BisectResult", "Comparison", "Explanation", "Failure", "InputError", "Matrix", "Minimized", "Options",
    "Origin", "Phase", "Result", "SweepResult", "Triage", "UntestableError", "bisect", "compare", "explain",
    "gate", "matrix", "minimize", "run", "sweep", "triage",
]  # fmt: skip

if not TYPE_CHECKING:  # A type checker would let any name through a module's __getattr__.

    def __getattr__(name: str) -> object:
        for module in (
            ("api.logs", "records", "api.runs", "api.searches", "api.gate", "api.triage")
            if name in __all__
            else ()
        ):
            if value := getattr(importlib.import_module(f"vrepro.{module}"), name, None):
                return value
        raise AttributeError(f"module 'vrepro' has no attribute '{name}'")
