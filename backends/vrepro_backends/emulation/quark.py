"""The native kernels of AMD Quark, by which vLLM emulates MXFP4 on a GPU that lacks it."""

from typing import Any

import torch

from vrepro_backends.ops.quantization import MX_GROUP, dequantize_mxfp4, rounded_to_mxfp4

from .rows import Table, like, require

QUARK = Table("compiled_op")
NAMESPACE = "quark_hw_emulation"


@QUARK.computes(NAMESPACE, shape=lambda x: like(x))
def qdq_mxfp4(x: torch.Tensor, group_size: int) -> torch.Tensor:
    require(group_size == MX_GROUP, f"qdq_mxfp4 in groups of {group_size}")
    return rounded_to_mxfp4(x).to(x.dtype)


@QUARK.computes(NAMESPACE)
def dq_uint8_mxfp4_to_half(x: torch.Tensor, scale: torch.Tensor, out: torch.Tensor, group_size: int) -> None:
    require(group_size == MX_GROUP, f"dq_uint8_mxfp4_to_half in groups of {group_size}")
    out.copy_(dequantize_mxfp4(x, scale))


def load_or_jit_stable_abi(**library: Any) -> None:
    for row in QUARK:
        setattr(getattr(torch.ops, NAMESPACE), row.name, row.member)
