"""What a commit's files say beforehand: whether it can be the culprit, how likely, and what it costs."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from vrepro.builds.trees import ENVIRONMENT_INPUTS, IMAGE_DOCKERFILE
from vrepro.records import Phase, Result
from vrepro.search.bisect.belief import Floats
from vrepro.search.bisect.build_range import Revision

_ROCM = re.compile(r"(?<![a-z])(rocm|aiter|amd|hip|gfx\d+|mi\d{3})", re.IGNORECASE)
# Mild, so that a wrong hint costs a run or two.
_IN_TRACEBACK, _ABOUT_ROCM = 6.0, 3.0
STEADY_ON_A_CPU, STEADY_ON_GPUS = 22, 7
# Import errors are left out: one rank may import a module that another is still compiling.
_PROGRAMMING_ERRORS = (
    *("AttributeError", "IndexError", "KeyError", "NameError"),
    *("NotImplementedError", "SyntaxError", "TypeError", "UnboundLocalError"),
)


def changes_what_runs(change: Revision, *, compiled: bool) -> bool:
    """Without a real AMD GPU nothing is compiled, so only the package and what it depends on count."""
    around = ("pyproject.toml", *((IMAGE_DOCKERFILE,) if compiled else ENVIRONMENT_INPUTS))
    return (compiled and change.native) or any(
        path.startswith("vllm/") or path in around for path in change.files
    )


def changes_tests(change: Revision) -> bool:
    """Tests also read examples, benchmarks and tools, so only documentation is ruled out."""
    return any(not path.startswith("docs/") for path in change.files)


def runs_unseen(change: Revision, result: Result) -> bool:
    """Whether the commit changes something besides vLLM's Python that such a run uses."""
    uses_native = bool(result.build.native or result.build.aiter_tree or result.is_dry)
    uses_tests = any(step.kind == "pytest" for step in result.steps)
    return (uses_native and change.native) or (
        uses_tests and any(path.startswith("tests/") for path in change.files)
    )


def steady_odds(result: Result) -> float:
    """How much likelier than usual it is that this failure shows in every run.

    Timing plays little part in a Python exception before any traffic. Real GPUs add races between ranks
    and their compiles, so there it must also be a plain programming error.
    """
    failure, hardware = result.failure, result.hardware
    if not failure or failure.kind not in ("python_exception", "invalid_config"):
        return 1
    if failure.phase is not Phase.BOOT and result.metrics.boot_seconds is not None:
        return 1
    if hardware.gpu == "described" and not hardware.gpus:
        return STEADY_ON_A_CPU
    is_plain = failure.kind == "invalid_config" or failure.title.partition(":")[0] in _PROGRAMMING_ERRORS
    return STEADY_ON_GPUS if is_plain else 1


def changes_aiter(change: Revision, *, compiled: bool) -> bool:
    folders = ("aiter/", "csrc/", "hsa/", "gradlib/", "3rdparty/") if compiled else ("aiter/",)
    return any(path.startswith(folders) for path in change.files)


def weight(change: Revision, traceback_files: Collection[str]) -> float:
    in_traceback = any(path in traceback_files for path in change.files)
    about_rocm = any(map(_ROCM.search, (change.subject, *change.files)))
    return (_IN_TRACEBACK if in_traceback else 1.0) * (_ABOUT_ROCM if about_rocm else 1.0)


def costs(changes: Sequence[Revision], built: Collection[int], native_cost: Floats | float) -> Floats:
    """The cost of each position, in runs. Builds share compiled code up to the next native change."""
    group = np.cumsum([0, *(change.native for change in changes)])
    return 1.0 + native_cost * ~np.isin(group, group[list(built)])
