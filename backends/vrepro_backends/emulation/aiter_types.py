"""AITER's enums and data types."""

import enum

import torch

from vrepro_backends.gpus import described_gpu

IS_GFX950 = described_gpu().architecture == "gfx950"
FP8 = torch.float8_e4m3fn if IS_GFX950 else torch.float8_e4m3fnuz
FP4 = getattr(torch, "float4_e2m1fn_x2", torch.uint8)  # as in AITER, for the torch of old releases
DTYPES = {"fp8": FP8, "fp8_e8m0": getattr(torch, "float8_e8m0fnu", torch.uint8), "fp4x2": FP4}
DTYPES |= {"i4x2": getattr(torch, "int4", torch.uint8)}
DTYPES |= {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

QuantType = enum.IntEnum(
    "QuantType", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128 per_256x128 per_1024x128", start=0
)
ActivationType = enum.IntEnum("ActivationType", "No Silu Gelu Swiglu Situv2", start=-1)
GateMode = enum.Enum("GateMode", {"SEPARATED": "separated", "INTERLEAVE": "interleave"})
