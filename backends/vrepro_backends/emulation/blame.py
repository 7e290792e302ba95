"""Tells an error of the build from one that follows from what the emulation lacks, guessed or invented."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

from vrepro_backends.events import UntestableError, untestable
from vrepro_backends.miniature.config import MANIFEST
from vrepro_backends.patching import Function

from . import inventions
from .config import config
from .inventions import module_of

_OURS = f"{__package__}."
_ROWS = (f"{_OURS}aiter.", f"{_OURS}vllm_ops.")
# vLLM probes for features by import and by hasattr, so absent names must raise as usual.
# They count as missing stand-ins only once such an error goes uncaught.
_MISSING_NAMES = (
    re.compile(r"'_OpNamespace' '(_C\w*|_\w+_C|aiter|quark_\w+)' object has no attribute '(\w+)'"),
    re.compile(r"No module named '((?:aiter|flydsl|amdsmi|mori|flash_attn|tilelang|vllm\._\w*C)\b[\w.]*)'"),
    re.compile(r"cannot import name '(?P<last>\w+)' from '((?:aiter|amdsmi|mori)\b[\w.]*)'"),
    re.compile(r"module '((?:aiter|amdsmi|mori)\b[\w.]*)' has no attribute '(\w+)'"),
)
# How torch's dispatcher refuses a call. The schema is our stand-in's, except in a dry run.
_OTHER_SCHEMA = re.compile(r"\b(_C\w*|_moe_C)::(\w+)(?:\(\) |'. Schema)")
_NO_GPU = re.compile(
    r"No CUDA GPUs are available|Found no NVIDIA driver|Torch not compiled with CUDA|CUDA driver version"
    r"|Cannot access accelerator device|Cannot re-initialize CUDA|0 active drivers|no CUDA-capable"
)
_USES_MODEL_FILES = re.compile(
    r"tokenizers\b|transformers\.(?:\w*(?:tokeniz|processing)|models\.\w+\.\w*(?:tokeniz|processing))"
    r"|vllm\.(?:tokenizers|renderers|reasoning|tool_parsers|multimodal\.processing|transformers_utils\.process)"
)
_NAMES_DEVICE = re.compile(r"\.is_(cpu|cuda)\b|\.device\b.*== .*cuda")
_NAMES_AITER = re.compile(r"'aiter\b")


def chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _passes_through(error: BaseException, *packages: str) -> bool:
    return any(module_of(frame).startswith(packages) for frame in frames(error))


def missing_stand_in(error: BaseException) -> str | None:
    is_dry = config().mode == "dry"
    for cause in chain(error):
        may_name_one = isinstance(
            cause, ImportError | AttributeError | ValueError
        )  # A refusal may quote one.
        for pattern in _MISSING_NAMES:
            if may_name_one and (match := pattern.search(str(cause))):
                name = ".".join(match.groups()[::-1] if match.groupdict() else match.groups())
                if not (config().aiter and name.startswith("aiter")):
                    further = "; --aiter pinned goes further" if is_dry and name.startswith("aiter") else ""
                    return f"The described GPU has no stand-in for {name}, which this build needs{further}."
        if type(cause) is RuntimeError and not is_dry and (match := _OTHER_SCHEMA.search(str(cause))):
            return f"The described GPU has no stand-in for this build's call of {match[1]}.{match[2]}."
    return None


def _needs_real_gpu(error: BaseException) -> str | None:
    for cause in chain(error):
        # On NVIDIA torch has the kernels that it has on ROCm, so there only a stand-in's call is excused.
        lacks_dtype = "not implemented for '" in str(cause) and (
            config().mode != "cuda" or _passes_through(cause, *_ROWS)
        )
        if lacks_dtype or _NO_GPU.search(str(cause)):
            return f"vrepro cannot emulate what this build does here: {str(cause).splitlines()[0]}"
    return None


def _own_mistake(error: BaseException) -> str | None:
    """Such an error, raised in this package or about its objects, means that it misread the build."""
    frame = frames(error)[-1]
    # Elsewhere in this package a RuntimeError is a kernel's word on the build's own arguments.
    is_workers = type(error) is RuntimeError and module_of(frame).endswith((".worker", ".executor"))
    if not (is_workers or isinstance(error, AttributeError | TypeError | KeyError | NameError)):
        return None
    owner = getattr(error, "obj", None)
    kind = owner if isinstance(owner, type) else type(owner)
    if kind is SimpleNamespace or kind.__module__.startswith((_OURS, "triton.runtime.interpreter")):
        return f"vrepro cannot emulate {kind.__name__}.{getattr(error, 'name', '')}, which this build uses."
    if module_of(frame).startswith(_OURS):
        return f"The described GPU's {frame.f_code.co_name} does not fit this build: {error!r}"
    return None


def _uncapturable_stand_in(error: BaseException | None) -> str | None:
    """The kernel that it stands for would not have waited for the GPU."""
    while error is not None:  # closing the spoilt capture raises another error over it
        if "when stream is capturing" in str(error):
            for frame in reversed(frames(error)):
                if module_of(frame).startswith(_ROWS):
                    return f"The stand-in for {frame.f_code.co_name} cannot be captured in a graph."
        error = error.__context__
    return None


def _after_guess(error: BaseException) -> str | None:
    theirs = [frame for frame in frames(error) if not module_of(frame).startswith(inventions.GO_BETWEENS)]
    if not theirs or isinstance(error, AttributeError | NameError | ImportError) or _is_a_finding(error):
        return None
    code = theirs[-1].f_code
    if code in inventions.results and isinstance(error, TypeError | ValueError) and "unpack" in str(error):
        return (
            f"{code.co_qualname} expects other results of {inventions.results[code]} than its stand-in gives."
        )
    if what := inventions.guesses.get(code):
        return f"{code.co_qualname} raised {error!r} after a guess for {what}, so vrepro cannot judge it."
    return None


def _is_a_finding(error: BaseException) -> bool:
    """The device itself says so, whatever values the build had."""
    return type(error).__name__ in ("OutOfMemoryError", "MemoryCheckError")


def _asserts_device(error: BaseException) -> str | None:
    if config().mode == "cpu" and isinstance(error, AssertionError):
        last = traceback.extract_tb(error.__traceback__)[-1]
        if _NAMES_DEVICE.search(last.line or ""):
            return f"{last.name} checks that a tensor is on the GPU, which is the CPU here."
    return None


def _invented_file(error: BaseException) -> str | None:
    lacks_key = isinstance(error, AttributeError) and _passes_through(
        error, "transformers.configuration_utils"
    )
    if lacks_key and inventions.REMOTE_CODE in inventions.files():
        return f"A stand-in for the model's config class lacks a key ({error}); {inventions.FILES_FIX}."
    for frame in frames(error):
        model = frame.f_locals.get("processor_name")
        if isinstance(model, str) and isinstance(error, OSError) and Path(model, MANIFEST).is_file():
            return "This build needs the model's processor, which a miniature lacks; use --profile dry."
        if (files := inventions.files()) and _USES_MODEL_FILES.match(module_of(frame)):
            cause = f"{error.__cause__ or error!r:.200}"
            return (
                f"The stand-in for the model's {files[-1]} does not fit it ({cause}); {inventions.FILES_FIX}."
            )
    return None


def _unfit_aiter(error: BaseException) -> str | None:
    if not config().aiter:
        return None
    names_aiter = _NAMES_AITER.search(str(error))
    if (
        isinstance(error, ImportError | OSError)
        and _passes_through(error, "aiter", "flydsl")
        and not names_aiter
    ):
        return f"AITER's Python needs what this machine lacks: {error!r}"
    is_missing = isinstance(error, ImportError | AttributeError) and names_aiter
    is_other_call = isinstance(error, TypeError) and re.search(r"\(\) (got|takes|missing)", str(error))
    if config().aiter != "pinned" and (is_missing or is_other_call):
        return f"This AITER is not the build's pin, and does not fit it: {error!r}; use --aiter pinned."
    return None


def _traced_our_code(error: BaseException) -> str | None:
    if type(error).__module__ == "torch._dynamo.exc" and "vrepro_backends" in str(error):
        return f"torch.compile tripped over the described GPU's own code: {str(error).splitlines()[0]}"
    return None


def explain(error: BaseException) -> str | None:
    """Why the error says nothing about the build, if it does not."""
    if known := next((cause for cause in chain(error) if isinstance(cause, UntestableError)), None):
        return str(known)
    lacks = (missing_stand_in, _needs_real_gpu, _own_mistake, _uncapturable_stand_in, _traced_our_code)
    made_up = (_asserts_device, _after_guess, _unfit_aiter, _invented_file)
    return next(filter(None, (why(error) for why in (*lacks, *made_up))), None)


@contextlib.contextmanager
def reported_as_untestable() -> Iterator[None]:
    try:
        yield
    except UntestableError:
        raise
    except Exception as error:
        if reason := explain(error):
            raise untestable(reason) from error
        raise


def reporting(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    with reported_as_untestable():
        return function(*args, **kwargs)
