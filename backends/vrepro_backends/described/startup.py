"""What happens in every Python process of a run, before anything imports torch or vLLM."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import TracebackType

from vrepro_backends import events

from . import memory_check, patches, patching, shortfalls

# What a CPU cannot do without. These win over the scenario's own values.
REQUIRED_ON_CPU = {
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # vLLM keeps Triton without a driver only if these are empty.
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
}
# A scenario may set any default otherwise.
DEFAULTS = {
    # Hand-written GEMMs for a few rows; they change no other choice.
    "VLLM_ROCM_USE_SKINNY_GEMM": "0",
    # These quantize MLA's projections for AITER kernels that have no stand-in.
    "VLLM_ROCM_USE_AITER_FP4BMM": "0",
    "VLLM_ROCM_USE_AITER_FP8BMM": "0",
    # Under 16 heads a rank, the default is a Gluon kernel, which cannot be interpreted.
    "VLLM_ROCM_AITER_MLA_ASM_PADDING": "asm",
    "GLOO_SOCKET_IFNAME": "lo",
}
DEFAULTS_ON_CPU = {
    # With no GPU context to protect, a fork saves each process its imports and their memory.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    # Threads that spin while they wait make every step ten times slower on a busy machine.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Huge pages for large tensors: a long prompt would otherwise spend seconds in page faults.
    "THP_MEM_ALLOC_ENABLE": "1",
}
DEFAULTS_ON_NVIDIA = {
    # Tuning for the wrong GPU takes long, and its winner, with its rounding, differs from run to run.
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
}
# If the build has these, they are for a GPU. Their ops come from `stand_ins.compiled`.
_NATIVE_MODULES = ("vllm._C", "vllm._C_stable_libtorch", "vllm._rocm_C")
_PROBE = "vrepro_backends.probe"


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


def is_on_nvidia() -> bool:
    return os.environ.get("VREPRO_DEVICE") == "cuda"


def describe_gpu() -> None:
    if is_on_nvidia():
        defaults, required, own_patches = DEFAULTS_ON_NVIDIA, {}, list(patches.ON_NVIDIA)
    else:
        defaults, required, own_patches = DEFAULTS_ON_CPU, REQUIRED_ON_CPU, list(patches.ON_CPU)
    unset = {name: value for name, value in (DEFAULTS | defaults).items() if name not in os.environ}
    set_environment(unset | required)
    patching.install(
        [*patches.EVERYWHERE, *own_patches, *(patches.MEMORY_CHECK if memory_check.ENABLED else ())]
    )
    sys.modules.update({name: module_from_spec(ModuleSpec(name, None)) for name in _NATIVE_MODULES})

    usual_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, ImportError) and _is_yet_to_import_probe(traceback):
            import_module(_PROBE)  # which puts its own hook around this one
            sys.excepthook(kind, error, traceback)
        if reason := shortfalls.missing_stand_in(error):
            events.untestable(reason)
        usual_hook(kind, error, traceback)

    sys.excepthook = hook


def platform_class() -> str:
    """The entry point that vLLM's platform detection calls."""
    return f"{__package__}.platform.{'NvidiaPlatform' if is_on_nvidia() else 'DescribedPlatform'}"
