"""What a user's script may count on from a described GPU, in any release, without the probe module."""

import importlib
import json
import os
import subprocess
import sys

import torch

ARCHITECTURE = {"MI300X": "gfx942", "MI350X": "gfx950", "MI355X": "gfx950"}[
    json.loads(os.environ["VREPRO_EMULATION"])["gpu"]
]
BACKENDS = ("rocm_attn", "rocm_aiter_fa", "mla.triton_mla", "mla.rocm_aiter_mla", "mla.rocm_aiter_mla_sparse")
IN_CHILD = "from vllm.platforms import current_platform; assert current_platform.is_rocm()"


def main():
    os.environ["VLLM_ROCM_USE_AITER"] = "1"
    from vllm.platforms import current_platform, rocm

    assert current_platform.is_rocm()
    assert rocm.on_gfx950() == (ARCHITECTURE == "gfx950")
    assert current_platform.is_fp8_fnuz() == (ARCHITECTURE == "gfx942")
    assert current_platform.get_device_capability().major == 9
    assert "MI3" in current_platform.get_device_name(0)
    assert current_platform.get_device_total_memory() >= 192 << 30
    for backend in BACKENDS:
        importlib.import_module(f"vllm.v1.attention.backends.{backend}")

    from vllm._aiter_ops import rocm_aiter_ops

    assert rocm_aiter_ops.is_enabled()
    weights, ids = torch.empty(1, 2), torch.empty(1, 2, dtype=torch.int32)
    torch.ops.vllm.rocm_aiter_grouped_topk(torch.arange(8.0)[None], weights, ids, 2, 1, True)
    assert sorted(ids[0].tolist()) == [6, 7]

    if "--child" in sys.argv:
        subprocess.run([sys.executable, "-c", IN_CHILD], check=True)


if __name__ == "__main__":
    main()
