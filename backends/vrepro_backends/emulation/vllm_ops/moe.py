"""vLLM's compiled ops around its Triton MoE kernel, which is the path without AITER."""

import torch

from vrepro_backends.events import op_ran

from ..memory_check import indices as check
from ..rows import TORCH_STAND_IN, require
from .table import OPS


def _route(
    weights: torch.Tensor,
    ids: torch.Tensor,
    scores: torch.Tensor,
    renormalize: bool,
    bias: torch.Tensor | None,
    scale: float,
    is_padding: torch.Tensor | None,
    best: torch.Tensor | None = None,
) -> None:
    op_ran("moe_routing", TORCH_STAND_IN)
    if best is None:
        best = (scores if bias is None else scores + bias).topk(ids.shape[1]).indices
    shares = scores.gather(1, best.long())
    weights[:] = (shares / shares.sum(dim=1, keepdim=True) if renormalize else shares) * scale
    ids[:] = best if is_padding is None else best.masked_fill(is_padding[: len(best), None].bool(), -1)


@OPS.computes("_moe_C", writes="weights ids")
def topk_softmax(
    weights: torch.Tensor,
    ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool = False,
    bias: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
) -> None:
    _route(weights, ids, logits.float().softmax(dim=1), renormalize, bias, 1.0, is_padding)


@OPS.computes("_moe_C", writes="weights ids")
def topk_sigmoid(
    weights: torch.Tensor,
    ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool = False,
    bias: torch.Tensor | None = None,
    scale: float = 1.0,
    is_padding: torch.Tensor | None = None,
) -> None:
    _route(weights, ids, logits.float().sigmoid(), renormalize, bias, scale, is_padding)


@OPS.computes("_moe_C", writes="weights ids")
def topk_softplus_sqrt(
    weights: torch.Tensor,
    ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool,
    scale: float,
    bias: torch.Tensor | None = None,
    tokens: torch.Tensor | None = None,
    experts_of_tokens: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
    image_bias: torch.Tensor | None = None,  # A miniature takes only text.
    first_image_token: int = 0,
) -> None:
    """DeepSeek-V4's first layers look a token's experts up in a table."""
    best = None
    if tokens is not None and experts_of_tokens is not None:
        tokens = tokens[: len(ids)].long()
        tokens = tokens if is_padding is None else tokens.masked_fill(is_padding[: len(ids)].bool(), 0)
        check.inside("topk_softplus_sqrt", "token", tokens, len(experts_of_tokens), experts_of_tokens)
        best = experts_of_tokens[tokens]
    scores = torch.nn.functional.softplus(logits.float()).sqrt()
    _route(weights, ids, scores, renormalize, bias, scale, is_padding, best)


@OPS.computes("_moe_C", writes="sorted_choices block_experts padded_count")
def moe_align_block_size(
    topk_ids: torch.Tensor,
    experts: int,
    block_size: int,
    sorted_choices: torch.Tensor,
    block_experts: torch.Tensor,
    padded_count: torch.Tensor,
    expert_map: torch.Tensor | None = None,
    scatter_indices: torch.Tensor | None = None,
) -> None:
    """Sort the tokens' choices by expert, and pad each expert's to whole blocks."""
    require(scatter_indices is None, "moe_align_block_size with scatter indices")
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        ids = expert_map[ids].long().masked_fill(ids < 0, -1)
    # Each place looks up its choice, so that no size depends on the ids and a graph can capture this.
    sorted_ids, choices = ids.sort(stable=True)
    bounds = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=ids.device))
    blocks = -(-bounds.diff() // block_size)
    block_ends = blocks.cumsum(0)
    places = torch.arange(len(sorted_choices), device=ids.device)
    owners = torch.searchsorted(block_ends, places // block_size, right=True).clamp_(max=experts - 1)
    sources = bounds[owners] + places - (block_ends - blocks)[owners] * block_size
    sources.masked_fill_(sources >= bounds[owners + 1], len(ids))
    sorted_choices.copy_(torch.nn.functional.pad(choices, (0, 1), value=len(ids))[sources])
    owners = torch.searchsorted(block_ends, torch.arange(len(block_experts), device=ids.device), right=True)
    block_experts.copy_(owners.masked_fill_(owners == experts, -1))
    padded_count.copy_(block_ends[-1] * block_size)
    check.ranges(
        "moe_align_block_size", "entry", torch.zeros_like(padded_count), padded_count, sorted_choices
    )


@OPS.computes("_moe_C", writes="out")
def moe_sum(
    outputs: torch.Tensor,
    out: torch.Tensor,
    topk_ids: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
) -> None:
    op_ran("experts", "vllm")
    if topk_ids is not None:
        if expert_map is not None:
            check.inside("moe_sum", "expert", topk_ids.clamp(min=0), len(expert_map), expert_map)
        places = topk_ids if expert_map is None else expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
        outputs = outputs.masked_fill(places[..., None] < 0, 0)
    out.copy_(outputs.sum(dim=1, dtype=torch.float32))
