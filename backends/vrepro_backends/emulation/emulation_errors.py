"""Tells an error of the build from one that only a described GPU would give."""

import contextlib
import os
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

from vrepro_backends.events import untestable
from vrepro_backends.miniature.config import MANIFEST

# vLLM probes for features by import and by hasattr, so absent names must raise as usual.
# They count as missing stand-ins only once such an error goes uncaught.
_MISSING_NAMES = (
    re.compile(r"'_OpNamespace' '(_C\w*|_\w+_C|aiter)' object has no attribute '(\w+)'"),
    re.compile(r"No module named '((?:aiter|amdsmi|flash_attn|tilelang|vllm\._\w*C)\b[\w.]*)'"),
    re.compile(r"cannot import name '(?P<last>\w+)' from '((?:aiter|amdsmi)\b[\w.]*)'"),
    re.compile(r"module '((?:aiter|amdsmi)\b[\w.]*)' has no attribute '(\w+)'"),
)
# How torch's dispatcher refuses a call. The schema is our stand-in's, except in a dry run.
_OTHER_SCHEMA = re.compile(r"\b(_C\w*|_moe_C)::(\w+)(?:\(\) |'. Schema)")
_NO_GPU = re.compile(
    r"No CUDA GPUs are available|Found no NVIDIA driver|Torch not compiled with CUDA|CUDA driver version"
    r"|Cannot access accelerator device|Cannot re-initialize CUDA|0 active drivers"
)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def missing_stand_in(error: BaseException) -> str | None:
    has_real_aiter = "VREPRO_AITER" in os.environ
    for cause in _chain(error):
        for pattern in _MISSING_NAMES:
            if isinstance(cause, ImportError | AttributeError) and (match := pattern.search(str(cause))):
                parts = match.groups()[::-1] if match.groupdict() else match.groups()
                if not (has_real_aiter and parts[0].startswith("aiter")):
                    further = (
                        "; --aiter pinned goes further"
                        if "VREPRO_DRY" in os.environ and parts[0].startswith("aiter")
                        else ""
                    )
                    name = ".".join(parts)
                    return f"The described GPU has no stand-in for {name}, which this build needs{further}."
        if (
            type(cause) is RuntimeError
            and "VREPRO_DRY" not in os.environ
            and (match := _OTHER_SCHEMA.search(str(cause)))
        ):
            return f"The described GPU has no stand-in for this build's call of {match[1]}.{match[2]}."
    return None


def _lacks_dtype(error: BaseException) -> bool:
    """On NVIDIA torch has the kernels that it has on ROCm, so there only a stand-in's call is excused."""
    if "not implemented for '" not in str(error):
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    is_in_stand_in = any(module.startswith(f"{__package__}.stand_ins.") for module in modules)
    return is_in_stand_in or os.environ.get("VREPRO_DEVICE") != "cuda"


def needs_real_gpu(error: BaseException) -> str | None:
    for cause in _chain(error):
        if _NO_GPU.search(str(cause)) or _lacks_dtype(cause):
            return f"This build needs a real GPU here: {str(cause).splitlines()[0]}"
    return None


def own_mistake(error: BaseException) -> str | None:
    """Such an error, raised in this package or about its objects, means that it misread the build."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    # Elsewhere in this package a RuntimeError is torch's word on the build's own arguments.
    is_workers = type(error) is RuntimeError and module.endswith((".worker", ".executor"))
    if not (is_workers or isinstance(error, AttributeError | TypeError | KeyError | NameError)):
        return None
    owner = type(getattr(error, "obj", None))
    if owner is SimpleNamespace or owner.__module__.startswith(f"{__package__}."):
        return f"The described GPU has less to it than this build needs: {error!r}"
    if not module.startswith(f"{__package__}."):
        return None
    return f"The described GPU's {frame.f_code.co_name} does not fit this build: {error!r}"


def uncapturable_stand_in(error: BaseException | None) -> str | None:
    """The kernel that it stands for would not have waited for the GPU."""
    while error is not None:  # closing the spoilt capture raises another error over it
        if "when stream is capturing" in str(error):
            for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
                if frame.f_globals.get("__name__", "").startswith(f"{__package__}.stand_ins."):
                    return f"The stand-in for {frame.f_code.co_name} cannot be captured in a graph."
        error = error.__context__
    return None


def lacks_processor(error: BaseException) -> str | None:
    """A miniature has none of the real model's processor files, or only made-up ones."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        model = frame.f_locals.get("processor_name")
        if isinstance(model, str) and isinstance(error, OSError) and Path(model, MANIFEST).is_file():
            return "This build needs the model's processor, which a miniature lacks; use --profile dry."
    return None


@contextlib.contextmanager
def reported_as_untestable(*more: Callable[[BaseException], str | None]) -> Iterator[None]:
    """For a server's worker. A script that reaches for `cuda` still fails: that may be what it tests."""
    try:
        yield
    except Exception as error:
        for explain in (missing_stand_in, needs_real_gpu, own_mistake, uncapturable_stand_in, *more):
            if reason := explain(error):
                raise untestable(reason) from error
        raise
