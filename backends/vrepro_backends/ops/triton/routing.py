"""Grouped top-k routing in Triton: one launch, one warp a token."""

import torch
import triton
import triton.language as tl

from vrepro_backends.ops.triton.target import require_dense_rows


@triton.jit
def _first_best(values: tl.tensor, places: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values), places, 2**30))


@triton.jit(do_not_specialize=["logits_stride"], do_not_specialize_on_alignment=["logits"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    logits_stride: tl.tensor,
    routed_scale: tl.tensor,
    shared_weight: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_MEMBERS: tl.constexpr,
    TILE_OUT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, TILE_GROUPS), tl.arange(0, TILE_MEMBERS)[None, :]
    experts = groups[:, None] * GROUP_SIZE + members
    real = (groups[:, None] < GROUPS) & (members < GROUP_SIZE)
    row = tl.load(logits + token * logits_stride + experts, mask=real, other=-float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(row)
    else:
        scores = tl.exp(row - tl.max(row))
        scores /= tl.sum(scores)

    merit = scores
    if bias is not None:
        merit += tl.load(bias + experts, mask=real, other=0.0).to(tl.float32)
    # Padding tokens can hold NaN. They too must get real, distinct experts, since ids become addresses.
    merit = tl.where(real, tl.where(merit > -1e30, merit, -1e30), -float("inf"))

    if TOP_GROUPS < GROUPS:
        group_merit = tl.max(merit, axis=1)
        if bias is not None and GROUP_SIZE > 1:
            best = tl.min(tl.where(merit == group_merit[:, None], members, TILE_MEMBERS), axis=1)
            group_merit += tl.max(tl.where(members == best[:, None], -float("inf"), merit), axis=1)
        closed = groups >= 0
        for _ in range(TOP_GROUPS):
            closed &= groups != _first_best(tl.where(closed, group_merit, -float("inf")), groups)
        merit = tl.where(closed[:, None], -float("inf"), merit)

    places = tl.arange(0, TILE_OUT)
    chosen = GROUPS * GROUP_SIZE + places - TOP_K  # what is not overwritten is a shared expert
    shares = tl.zeros([TILE_OUT], tl.float32)
    for place in range(TOP_K):
        expert = _first_best(merit, experts)
        picked = real & (experts == expert)
        chosen = tl.where(places == place, expert, chosen)
        shares = tl.where(places == place, tl.sum(tl.where(picked, scores, 0.0)), shares)
        merit = tl.where(picked, -float("inf"), merit)
    if RENORMALIZE:
        shares /= tl.maximum(tl.sum(shares), 1.1754944e-38)

    at = token * (TOP_K + SHARED) + places
    shares = tl.where(places < TOP_K, shares * routed_scale, shared_weight)
    tl.store(weights + at, shares, mask=places < TOP_K + SHARED)
    tl.store(ids + at, chosen, mask=places < TOP_K + SHARED)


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
    """The twin of `ops.routing.grouped_topk`. Among equals the lowest id wins."""
    if scoring not in ("sigmoid", "softmax"):
        raise ValueError(f"Grouped top-k scores by sigmoid or softmax, not by {scoring!r}.")
    tokens, experts = logits.shape
    if not 0 < top_groups <= groups or experts % groups or top_k > top_groups * (experts // groups):
        raise ValueError(
            f"Cannot take {top_k} of {experts} experts from {top_groups} of {groups} equal groups. "
            "Check n_group, topk_group and num_experts_per_tok in the model's config."
        )
    require_dense_rows(logits=logits)
    weights = torch.empty(tokens, top_k + shared_experts, dtype=torch.float32, device=logits.device)
    ids = torch.empty_like(weights, dtype=torch.int32)
    _route[(tokens,)](
        logits,
        None if bias is None else bias.contiguous(),
        weights,
        ids,
        logits.stride(0),
        float(routed_scale),
        float(shared_weight),
        GROUPS=groups,
        GROUP_SIZE=experts // groups,
        TOP_GROUPS=top_groups,
        TOP_K=top_k,
        SHARED=shared_experts,
        SIGMOID=scoring == "sigmoid",
        RENORMALIZE=renormalize,
        TILE_GROUPS=triton.next_power_of_2(groups),
        TILE_MEMBERS=triton.next_power_of_2(experts // groups),
        TILE_OUT=triton.next_power_of_2(top_k + shared_experts),
        num_warps=1,
    )
    return weights, ids
