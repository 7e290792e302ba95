"""A model at its real size, for its shapes alone: only indices are computed, and one process is one rank.

`model` makes a folder to serve from a `config.json`. `tensors` and `operations` give the worker a GPU whose
large tensors are never touched. `native_ops`, `triton_kernels` and `aiter` skip the kernels, `collectives`
and `executor` stand for the other ranks, and `compilation` runs torch.compile's passes.
"""

import json
import os

from vrepro_backends.emulation.environment import NO_VISIBLE_GPU, WITHOUT_GPU

_SETTINGS = json.loads(os.environ.get("VREPRO_DRY") or "{}")
RANK: int | None = _SETTINGS.get("rank")
COMPILES: bool = _SETTINGS.get("compile", False)

AITER = "vrepro_backends.emulation.modes.dry.aiter.package"
REQUIRED = NO_VISIBLE_GPU | (
    # No code is generated, so there is none to keep.
    {"VLLM_DISABLE_COMPILE_CACHE": "1", "VLLM_USE_AOT_COMPILE": "0", "VLLM_USE_STANDALONE_COMPILE": "0"}
    if COMPILES
    else {"TORCHDYNAMO_DISABLE": "1"}
)
DEFAULTS = WITHOUT_GPU
