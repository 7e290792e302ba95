"""AITER's enums and data types, and its answers about the GPU and its tuning."""

from types import SimpleNamespace

from vrepro_backends.emulation.aiter_types import DTYPES, IS_GFX950, ActivationType, GateMode, QuantType
from vrepro_backends.gpus import described_gpu

from .rows import ROWS, guessed

ROWS |= DTYPES | {
    "d_dtypes": DTYPES,
    "QuantType": QuantType,
    "ActivationType": ActivationType,
    "GateMode": GateMode,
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
guessed("supports_dsv4_i384_fhmoe", False, _UNTUNED)
guessed("get_gemm_config", ({}, False), _UNTUNED)
for _name in (
    "get_GEMM_config",
    "get_GEMM_config_with_quant_type",
    "get_mxscale_bpreshuffle_config",
    "lookup_mxscale_bmm_config",
):
    guessed(_name, None, _UNTUNED)
