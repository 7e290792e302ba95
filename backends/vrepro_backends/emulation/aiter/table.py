"""The table of AITER's rows, with its enums, its data types and its answers about the GPU."""

import enum
import os

import torch

from ..config import described_gpu
from ..rows import Table

AITER = Table("aiter")

IS_GFX950 = described_gpu().architecture == "gfx950"
FP8 = torch.float8_e4m3fn if IS_GFX950 else torch.float8_e4m3fnuz
FP4 = getattr(torch, "float4_e2m1fn_x2", torch.uint8)  # as in AITER, for the torch of old releases
E8M0 = getattr(torch, "float8_e8m0fnu", torch.uint8)
DTYPES = {"fp8": FP8, "fp8_e8m0": E8M0, "fp4x2": FP4, "i4x2": getattr(torch, "int4", torch.uint8)}
DTYPES |= {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPES |= {"i8": torch.int8, "i32": torch.int32}

QuantType = enum.IntEnum(
    "QuantType", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128 per_256x128 per_1024x128", start=0
)
ActivationType = enum.IntEnum("ActivationType", "No Silu Gelu Swiglu Situv2 Relu2", start=-1)
GateMode = enum.Enum("GateMode", {"SEPARATED": "separated", "INTERLEAVE": "interleave"})

_CHIP_INFO = "aiter.jit.utils.chip_info aiter.ops.gemm_op_a8w8"

for _name, _dtype in (DTYPES | {"d_dtypes": DTYPES}).items():
    AITER.constant(_name, _dtype, "aiter.dtypes")
AITER.constant("QuantType", QuantType, "aiter")
AITER.constant("ActivationType", ActivationType, "aiter")
AITER.constant("GateMode", GateMode, "aiter.ops.flydsl.moe_common")
AITER.constant("get_gfx get_gfx_runtime", lambda: described_gpu().architecture, _CHIP_INFO)
AITER.constant("get_cu_num", lambda: described_gpu().compute_units, _CHIP_INFO)
AITER.constant("get_cdna_version", lambda: 4 if IS_GFX950 else 3)
AITER.constant("is_tdm_avail", lambda: False)  # gfx1250 alone has that unit

# vLLM reads AITER's sources, and finds nothing there.
AITER.constant("AITER_CSRC_DIR", os.devnull)
