"""Real values on an NVIDIA GPU, with compiled Triton kernels and real graphs."""

from vrepro_backends.emulation.environment import WITH_STAND_INS

AITER = "vrepro_backends.emulation.stand_ins.aiter_package"
REQUIRED: dict[str, str] = {}
DEFAULTS = {
    **WITH_STAND_INS,
    # Tuning for the wrong GPU takes long, and its winner, with its rounding, differs from run to run.
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
}
