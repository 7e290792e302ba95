"""An AMD GPU described to an unedited vLLM, so that its own ROCm Python runs on a CPU.

`startup` runs first in every process, `patches` lists all that is changed, `platform` and `worker`
are what vLLM loads, `stand_ins` take the place of native code, and `lockstep` runs Triton kernels.
Keep this file free of imports: every Python process of a run loads it.
"""
