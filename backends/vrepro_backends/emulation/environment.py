"""The variables that each mode sets."""

import os

from vrepro_backends import events

from .config import Config

# vLLM keeps Triton without a driver only if these are empty.
_NO_VISIBLE_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
# A dry run generates no code, so there is none to keep.
_NO_CODE = {
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_USE_AOT_COMPILE": "0",
    "VLLM_USE_STANDALONE_COMPILE": "0",
}
_WITHOUT_GPU = {
    # With no GPU context to protect, a fork saves each process its imports and their memory.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    # Threads that spin while they wait make every step ten times slower on a busy machine.
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's, which have no such policy.
}
KERNEL_CHOICES = {
    # Hand-written GEMMs for a few rows; they change no other choice.
    "VLLM_ROCM_USE_SKINNY_GEMM": "0",
    # Under 16 heads a rank, the default is a Gluon kernel, which cannot be interpreted.
    "VLLM_ROCM_AITER_MLA_ASM_PADDING": "asm",
}
_WITH_VALUES = KERNEL_CHOICES | {"GLOO_SOCKET_IFNAME": "lo"}
# A scenario may override these.
DEFAULTS = {
    "dry": _WITHOUT_GPU,
    # Huge pages for large tensors: a long prompt would otherwise spend seconds in page faults.
    "cpu": _WITH_VALUES
    | _WITHOUT_GPU
    | {"THP_MEM_ALLOC_ENABLE": "1", "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1"},
    # Tuning for the wrong GPU takes long, and its winner, with its rounding, differs from run to run.
    "cuda": _WITH_VALUES | {"VLLM_TRITON_FORCE_FIRST_CONFIG": "1"},
}
set_here: set[str] = set()


def required(config: Config) -> dict[str, str]:
    dynamo = {"TORCHDYNAMO_DISABLE": "0" if config.compile else "1"}
    return {
        "dry": _NO_VISIBLE_GPU | (_NO_CODE if config.compile else dynamo),
        "cpu": _NO_VISIBLE_GPU | dynamo | {"TRITON_INTERPRET": "1"},
        "cuda": {},
    }[config.mode]


def set_environment(variables: dict[str, str]) -> None:
    """Set those that differ, and tell the harness."""
    changed = {name: value for name, value in variables.items() if os.environ.get(name) != value}
    if changed:
        os.environ.update(changed)
        set_here.update(changed)
        events.environment_set(changed)
