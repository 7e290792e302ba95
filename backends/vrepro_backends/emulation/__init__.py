"""An AMD GPU described to an unedited vLLM, so that its ROCm Python runs with no such GPU.

`startup` runs first in every process, and reads the `config` that the harness wrote. What lies under vLLM has
stand-ins: the `device`, `aiter`, and the compiled ops in `vllm_ops`. `patches` lists all that is changed, for
each of the `modes`, and `blame` tells our errors from the build's. Keep this file free of imports.
"""
