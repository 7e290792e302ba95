"""An AMD GPU described to an unedited vLLM, so that its ROCm Python runs with no such GPU.

`startup` runs first in every process, and picks one of three ways of running:

- `cpu` computes real values on a CPU, with `stand_ins` in the place of native code;
- `nvidia` computes them on an NVIDIA GPU, with the same stand-ins and real graphs;
- `dry` computes only indices, so that a model of any size fits.

Each has its `patches`, `platform` and `worker`, and those of this package hold what they share. `interpreter`
runs Triton on a CPU, under the `memory_check`. Keep this file free of imports: every process loads it.
"""
