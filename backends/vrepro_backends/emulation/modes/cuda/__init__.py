"""Real values on an NVIDIA GPU, with compiled Triton kernels and real graphs."""
