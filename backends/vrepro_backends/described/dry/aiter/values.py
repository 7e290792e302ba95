"""AITER's enums and data types, and its answers about the GPU and its tuning."""

import enum
from types import SimpleNamespace

import torch

from vrepro_backends.gpus import described_gpu

from .rows import ROWS, guessed

IS_GFX950 = described_gpu().architecture == "gfx950"
FP8 = torch.float8_e4m3fn if IS_GFX950 else torch.float8_e4m3fnuz
FP4 = torch.float4_e2m1fn_x2

_DTYPES = {"fp8": FP8, "fp8_e8m0": torch.float8_e8m0fnu, "fp4x2": FP4, "i4x2": torch.int4}
_DTYPES |= {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_QUANT_TYPES = "No per_Tensor per_Token per_1x32 per_1x128 per_128x128 per_256x128 per_1024x128"
QuantType = enum.IntEnum("QuantType", _QUANT_TYPES, start=0)  # type: ignore[misc]

ROWS |= _DTYPES | {
    "d_dtypes": _DTYPES,
    "QuantType": QuantType,
    "ActivationType": enum.IntEnum("ActivationType", "No Silu Gelu Swiglu Situv2", start=-1),
    "GateMode": enum.Enum("GateMode", {"SEPARATED": "separated", "INTERLEAVE": "interleave"}),
    "get_gfx_runtime": lambda: described_gpu().architecture,
    "get_cu_num": lambda: described_gpu().compute_units,
    "get_cdna_version": lambda: 4 if IS_GFX950 else 3,
    "is_tdm_avail": lambda: False,  # gfx1250 alone has that unit
}

_UNTUNED = "no GEMM was taken to be tuned for its shape"
ROWS["AITER_CONFIGS"] = SimpleNamespace(
    **{
        f"AITER_CONFIG_{table}_FILE": "/dev/null"
        for table in (
            "FMOE",
            "GEMM_A8W8",
            "GEMM_A8W8_BPRESHUFFLE",
            "GEMM_A8W8_BLOCKSCALE",
            "GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE",
        )
    }
)
guessed("get_gemm_config", ({}, False), _UNTUNED)
for _name in (
    "get_GEMM_config",
    "get_GEMM_config_with_quant_type",
    "get_mxscale_bpreshuffle_config",
    "lookup_mxscale_bmm_config",
):
    guessed(_name, None, _UNTUNED)
