"""What happens in every Python process of a run, before anything imports torch or vLLM."""

import gc
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType, TracebackType

from vrepro_backends import bytecode, events
from vrepro_backends.imports import when_imported

from . import blame, environment, inventions, patches
from .config import config
from .patches import Stage

# If the build has these, they are for a GPU. Their ops are registered by `vllm_ops`.
_NATIVE_MODULES = ("vllm._C", "vllm._C_stable_libtorch", "vllm._rocm_C")
_ALLOCATOR = "vllm.cumem_allocator"
_PROBE = "vrepro_backends.probe"
_YOUNG_COLLECTIONS_TO_A_FULL_ONE = 300


def _is_yet_to_import_probe(traceback: TracebackType | None) -> bool:
    """Sorted imports put `vllm` before `vrepro_backends`, so a probe can die before it is known as one."""
    names = set(traceback.tb_frame.f_code.co_names if traceback else ())
    return _PROBE not in sys.modules and (_PROBE in names or names.issuperset(_PROBE.split(".")))


def _start_sooner() -> None:
    if folder := os.environ.get("VREPRO_BYTECODE"):
        bytecode.share_through(folder)
    # Full collections find nothing while modules load, and would take a seventh of that time.
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_TO_A_FULL_ONE)


def _patch_torch(torch: ModuleType) -> None:
    if config().compile and config().mode != "cuda":
        import_module(f"{__package__}.torch_compile").list_torch_functions()
    patches.install(Stage.TORCH)


def _patch_device(interface: ModuleType) -> None:
    patches.install(Stage.VLLM)


def _from_the_runtime(name: str) -> object:
    if name.startswith("_"):
        raise AttributeError(name)
    events.patched(f"{_ALLOCATOR}.{name}", "the sleep-mode allocator is compiled for a GPU.")
    return getattr(import_module(f"{__package__}.device.runtime"), name)


def describe_gpu() -> None:
    _start_sooner()
    unset = {
        name: value for name, value in environment.DEFAULTS[config().mode].items() if name not in os.environ
    }
    environment.set_environment(unset | environment.required(config()))
    if config().aiter:
        import_module(f"{__package__}.aiter.real").provide_rocm_tools()
    # Patches are written with torch, and nothing that they change runs without it.
    when_imported("torch", _patch_torch)
    when_imported("vllm.platforms.interface", _patch_device)
    sys.modules.update({name: module_from_spec(ModuleSpec(name, None)) for name in _NATIVE_MODULES})
    if config().mode != "cuda":
        allocator = sys.modules[_ALLOCATOR] = module_from_spec(ModuleSpec(_ALLOCATOR, None))
        vars(allocator)["__getattr__"] = _from_the_runtime

    usual_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, ImportError) and _is_yet_to_import_probe(traceback):
            import_module(_PROBE)  # which puts its own hook around this one
            sys.excepthook(kind, error, traceback)
        # Until a script uses the GPU, reaching for one may be the very bug that it looks for.
        explain = blame.explain if inventions.is_gpu_in_use else blame.missing_stand_in
        if reason := explain(error):
            events.untestable(reason)
        usual_hook(kind, error, traceback)

    sys.excepthook = hook


def platform_class() -> str:
    """The entry point that vLLM's platform detection calls."""
    return f"{__package__}.modes.{config().mode}.platform.Platform"
