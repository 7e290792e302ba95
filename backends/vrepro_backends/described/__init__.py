"""An AMD GPU described to an unedited vLLM, so that its ROCm Python runs on a CPU or an NVIDIA GPU.

`startup` runs first in every process, `patches` lists all that is changed, `platform` and the two workers
are what vLLM loads, `stand_ins` take the place of native code, and `lockstep` runs Triton on a CPU.
Keep this file free of imports: every Python process of a run loads it.
"""
