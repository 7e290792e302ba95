"""Real values on a CPU: a miniature's weights are loaded, and torch computes what the kernels would."""

from vrepro_backends.emulation.environment import (
    NO_VISIBLE_GPU,
    WITH_STAND_INS,
    WITH_TORCH_COMPILE,
    WITHOUT_GPU,
)

AITER = "vrepro_backends.emulation.stand_ins.aiter_package"
REQUIRED = {
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "0" if WITH_TORCH_COMPILE else "1",
    **NO_VISIBLE_GPU,
}
DEFAULTS = {
    **WITH_STAND_INS,
    **WITHOUT_GPU,
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    # Huge pages for large tensors: a long prompt would otherwise spend seconds in page faults.
    "THP_MEM_ALLOC_ENABLE": "1",
}
