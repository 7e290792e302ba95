"""What AITER is known to assert or abort on. The dry run's table and the stand-ins both ask here."""

import torch
from torch import Tensor

from .aiter_types import FP8, IS_GFX950

_GROUP_COUNTS = (1, 2, 4, 8)


class AiterRefusal(AssertionError):
    """AITER itself would assert or abort here."""


def refuse_unless(condition: object, what: str) -> None:
    if not condition:
        raise AiterRefusal(f"AITER refuses {what}")


def mla_decode(q: Tensor, q_scale: Tensor | None, kv_scale: Tensor | None) -> None:
    heads = q.shape[1]
    refuse_unless(heads == 8 or heads % 16 == 0, f"mla_decode_fwd with {heads} heads")
    refuse_unless(q.dtype in (torch.bfloat16, FP8), f"mla_decode_fwd with queries of {q.dtype}")
    refuse_unless(q.is_contiguous(), "mla_decode_fwd with strided queries")
    has_scales = q_scale is not None and kv_scale is not None
    refuse_unless(q.dtype != FP8 or has_scales, "mla_decode_fwd with fp8 queries and no scales")


def mla_gluon(q_nope: Tensor) -> None:
    refuse_unless(IS_GFX950, "this GPU: mla_gluon requires gfx950")
    refuse_unless(q_nope.dtype == torch.bfloat16, f"mla_gluon with queries of {q_nope.dtype}")


def grouped_heads(heads: int, key_heads: int) -> None:
    refuse_unless(heads % key_heads == 0, "query heads that are no multiple of the key heads")


def mqa_logits(q: Tensor) -> None:
    refuse_unless(
        q.shape[1].bit_count() == 1, f"fp8_mqa_logits with {q.shape[1]} heads, which is no power of two"
    )


def expert_groups(name: str, logits: Tensor, groups: int, chosen_groups: int) -> None:
    refuse_unless(groups in _GROUP_COUNTS, f"{name} with {groups} groups of experts")
    refuse_unless(1 <= chosen_groups <= groups, f"{name} with {chosen_groups} of {groups} groups")
    refuse_unless(logits.stride(1) == 1, f"{name} with strided logits")


def fused_moe(w1: Tensor, w2: Tensor) -> None:
    refuse_unless(len(w1) == len(w2), "fused_moe with weights of different numbers of experts")


def weight_tiles(rows: int, columns: int, layout: tuple[int, int]) -> None:
    tile = f"{layout[0]} by {2 * layout[1]}"
    fits = rows % layout[0] == 0 and columns % (2 * layout[1]) == 0
    refuse_unless(fits, f"to shuffle a weight of {rows} by {columns} into tiles of {tile}")


def scale_matrix(scales: Tensor) -> None:
    refuse_unless(scales.dim() == 2, "to shuffle scales that are no matrix")
