"""What happens in every Python process of a run, before anything imports torch or vLLM."""

import gc
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import TracebackType

from vrepro_backends import bytecode, events
from vrepro_backends.imports import when_imported

from . import emulation_errors
from .modes import cpu, cuda, dry

# If the build has these, they are for a GPU. Their ops are registered by the way of running.
_NATIVE_MODULES = ("vllm._C", "vllm._C_stable_libtorch", "vllm._rocm_C")
_PROBE = "vrepro_backends.probe"
_YOUNG_COLLECTIONS_TO_A_FULL_ONE = 300

# Each names its stand-in for `AITER`, its `REQUIRED` variables, and `DEFAULTS` that a scenario may override.
WAY = dry if "VREPRO_DRY" in os.environ else cuda if os.environ.get("VREPRO_DEVICE") == "cuda" else cpu


def set_environment(variables: dict[str, str]) -> None:
    """Set those that differ, and tell the harness."""
    changed = {name: value for name, value in variables.items() if os.environ.get(name) != value}
    if changed:
        os.environ.update(changed)
        events.environment_set(changed)


def _is_yet_to_import_probe(traceback: TracebackType | None) -> bool:
    """Sorted imports put `vllm` before `vrepro_backends`, so a probe can die before it is known as one."""
    names = set(traceback.tb_frame.f_code.co_names if traceback else ())
    return _PROBE not in sys.modules and (_PROBE in names or names.issuperset(_PROBE.split(".")))


def _start_sooner() -> None:
    if folder := os.environ.get("VREPRO_BYTECODE"):
        bytecode.share_through(folder)
    # Full collections find nothing while modules load, and would take a seventh of that time.
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_TO_A_FULL_ONE)


def describe_gpu() -> None:
    _start_sooner()
    unset = {name: value for name, value in WAY.DEFAULTS.items() if name not in os.environ}
    no_rust = {name: "0" for name in os.environ if name.startswith("VLLM_USE_RUST")}  # It is compiled code.
    set_environment(unset | WAY.REQUIRED | no_rust)
    # Patches are written with torch, and nothing that they change runs without it.
    when_imported("torch", lambda _: import_module(f"{WAY.__name__}.patches").install())
    sys.modules.update({name: module_from_spec(ModuleSpec(name, None)) for name in _NATIVE_MODULES})

    usual_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, ImportError) and _is_yet_to_import_probe(traceback):
            import_module(_PROBE)  # which puts its own hook around this one
            sys.excepthook(kind, error, traceback)
        if reason := emulation_errors.missing_stand_in(error):
            events.untestable(reason)
        usual_hook(kind, error, traceback)

    sys.excepthook = hook


def platform_class() -> str:
    """The entry point that vLLM's platform detection calls."""
    return f"{WAY.__name__}.platform.Platform"
