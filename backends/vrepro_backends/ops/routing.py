"""Grouped top-k routing, as in DeepSeek-V3, with the shared experts appended."""

import torch


def grouped_topk(
    logits: torch.Tensor,
    top_k: int,
    groups: int,
    top_groups: int,
    *,
    bias: torch.Tensor | None = None,
    scoring: str = "sigmoid",
    renormalize: bool = True,
    routed_scale: float = 1.0,
    shared_experts: int = 0,
    shared_weight: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Route `logits [T, E]`: fp32 weights and int32 expert ids, each `[T, top_k + shared_experts]`.

    The experts come from the `top_groups` best groups. With a `bias [E]`, experts are chosen by
    score + bias and a group counts as the sum of its best two; without, as its best one. The weights
    never include the bias. Shared experts have the ids from E on, and `routed_scale` leaves them alone.
    """
    if scoring not in ("sigmoid", "softmax"):
        raise ValueError(f"Grouped top-k scores by sigmoid or softmax, not by {scoring!r}.")
    tokens, experts = logits.shape
    scores = logits.float().sigmoid() if scoring == "sigmoid" else logits.float().softmax(dim=-1)
    merit = (scores if bias is None else scores + bias.float()).unflatten(1, (groups, -1))
    counted = 1 if bias is None else min(2, merit.shape[-1])
    best_groups = merit.topk(counted, dim=-1).values.sum(dim=-1).topk(top_groups, dim=-1).indices
    closed = torch.ones(tokens, groups, dtype=torch.bool, device=logits.device).scatter_(
        1, best_groups, False
    )
    ids = merit.masked_fill(closed[..., None], -torch.inf).flatten(1).topk(top_k, dim=-1).indices

    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / weights.sum(dim=-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return with_shared_experts(weights * routed_scale, ids.int(), experts, shared_experts, shared_weight)


def with_shared_experts(
    weights: torch.Tensor, ids: torch.Tensor, first_id: int, count: int, weight: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Send every token to `count` more experts."""
    shared = torch.arange(first_id, first_id + count, dtype=ids.dtype, device=ids.device).expand(len(ids), -1)
    return torch.cat([weights, weights.new_full(shared.shape, weight)], dim=1), torch.cat(
        [ids, shared], dim=1
    )
