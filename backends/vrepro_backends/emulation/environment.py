"""Variables that more than one way of running sets."""

import os

# A run that computes values leaves torch.compile out unless this asks for it, since it takes minutes.
WITH_TORCH_COMPILE = os.environ.get("VREPRO_TORCH_COMPILE") == "1"
# vLLM keeps Triton without a driver only if these are empty.
NO_VISIBLE_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
WITHOUT_GPU = {
    # With no GPU context to protect, a fork saves each process its imports and their memory.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    # Threads that spin while they wait make every step ten times slower on a busy machine.
    "OMP_WAIT_POLICY": "PASSIVE",
}
WITH_STAND_INS = {
    # Hand-written GEMMs for a few rows; they change no other choice.
    "VLLM_ROCM_USE_SKINNY_GEMM": "0",
    # Under 16 heads a rank, the default is a Gluon kernel, which cannot be interpreted.
    "VLLM_ROCM_AITER_MLA_ASM_PADDING": "asm",
    "GLOO_SOCKET_IFNAME": "lo",
}
