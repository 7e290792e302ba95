"""The gated MLPs of a mixture of experts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from vrepro_backends.ops.tiling import spans

_TOKENS_AT_ONCE = 2048

Activation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def swiglu(gate: torch.Tensor, up: torch.Tensor, limit: float | None = None) -> torch.Tensor:
    """`silu(gate) * up`. Some models cap both inputs at a `limit`."""
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up


def _dequantized(weights: torch.Tensor, scales: torch.Tensor | None, expert: int) -> torch.Tensor:
    """One expert's matrix in fp32. Its scales are one number, one a row, or a grid of equal blocks."""
    matrix = weights[expert].float()
    if scales is None:
        return matrix
    grid = scales[expert].float()
    grid = grid if grid.dim() == 2 else grid.reshape(-1, 1)
    for axis, size in enumerate(matrix.shape):
        grid = grid.repeat_interleave(-(-size // grid.shape[axis]), dim=axis).narrow(axis, 0, size)
    return matrix * grid


def _picks_tokens(device: torch.device) -> bool:
    return device.type == "cpu"


def expert_mlps(
    hidden: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    *,
    expert_map: torch.Tensor | None = None,
    gate_up_scales: torch.Tensor | None = None,
    down_scales: torch.Tensor | None = None,
    biases: tuple[torch.Tensor | None, torch.Tensor | None] = (None, None),
    activation: Activation = swiglu,
    weight_on_input: bool = False,
) -> torch.Tensor:
    """The weighted sum, for each of `hidden [T, D]`, of the experts that `ids [T, K]` names.

    `gate_up` is `[E, 2 * I, D]` with the gate first and `down` is `[E, D, I]`, in any float dtype.
    `expert_map` turns an id into its place in those, or -1 if another rank holds it. Negative ids
    are skipped. On a GPU every expert sees every token, which suits small models only: it can be
    captured in a graph, and rounds the same whether it is or not.
    """
    if expert_map is not None:
        ids = expert_map[ids.clamp(min=0)].masked_fill(ids < 0, -1)
    out = torch.zeros(hidden.shape, dtype=torch.float32, device=hidden.device)
    sparse = _picks_tokens(ids.device)
    experts = ids[(ids >= 0) & (ids < len(down))].unique().tolist() if sparse else range(len(down))
    for expert in experts:
        chosen = ids == expert
        share = weights.float().masked_fill(~chosen, 0).sum(dim=1, keepdim=True)
        tokens = chosen.any(dim=1).nonzero()[:, 0] if sparse else torch.arange(len(ids), device=ids.device)
        first = _dequantized(gate_up, gate_up_scales, expert)
        second = _dequantized(down, down_scales, expert)
        first_bias, second_bias = (None if bias is None else bias[expert].float() for bias in biases)
        for span in spans(len(tokens), _TOKENS_AT_ONCE):
            rows = tokens[span]
            inputs = hidden[rows].float() * share[rows] if weight_on_input else hidden[rows].float()
            inner = activation(*F.linear(inputs, first, first_bias).chunk(2, dim=-1))
            result = F.linear(inner, second, second_bias)
            out.index_add_(0, rows, result if weight_on_input else result * share[rows])
    return out.to(hidden.dtype)
