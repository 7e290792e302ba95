"""The three ways to emulate a GPU. Each has the `platform` and the `worker` that vLLM loads.

- `cpu` computes real values on a CPU, with torch in the place of native code;
- `cuda` computes them on an NVIDIA GPU, with compiled Triton kernels and real graphs;
- `dry` computes only indices, so that a model of any size fits.
"""
