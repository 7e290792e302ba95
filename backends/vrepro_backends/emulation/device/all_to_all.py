"""MoRI's dispatch of tokens to the ranks that hold their experts, and its combination of their outputs."""

import enum
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vrepro_backends import events

from ..memory_check import indices as check
from .collectives import gathered
from .graphs import as_collective

EpDispatchCombineKernelType = enum.Enum("EpDispatchCombineKernelType", "IntraNode InterNodeV1 InterNodeV1LL")
EpDispatchCombineConfig = SimpleNamespace
_groups: list[Any] = []


def shmem_torch_process_group_init(name: Any) -> int:
    events.unchecked("A stand-in did MoRI's all-to-all, and MoRI's own heap was not counted.")
    _groups.append(torch._C._distributed_c10d._resolve_process_group(name))
    return 0


class EpDispatchCombineOp:
    def __init__(self, config: SimpleNamespace) -> None:
        self.config, self._group = config, _groups[-1]
        self._capacity = config.world_size * config.max_num_inp_token_per_rank

    def _from_all_ranks(self, rows: Tensor, counts: list[int]) -> Tensor:
        return torch.cat(gathered(rows, counts, self._group))

    @as_collective
    def dispatch(
        self,
        input: Tensor,
        weights: Tensor,
        scales: Tensor | None,
        indices: Tensor,
        *tuning: Any,
        **more: Any,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor]:
        """Buffers of the full capacity, and the number of their first rows that are for this rank."""
        config, own = self.config, torch.tensor([len(input)], device="cpu")
        check.inside(
            "mori dispatch", "token", own[own > 0] - 1, config.max_num_inp_token_per_rank, input, store=True
        )
        self._counts = self._from_all_ranks(own, [1] * config.world_size).tolist()
        experts = self._from_all_ranks(indices, self._counts)
        is_for_this_rank = (experts // config.num_experts_per_rank == config.rank).any(dim=1)
        # The tokens for other ranks come last, where they stand for what the buffers held before.
        self._order = (~is_for_this_rank).int().argsort(stable=True)
        self._received = is_for_this_rank.sum(dtype=torch.int32).view(1)

        def received(rows: Tensor) -> Tensor:
            everyones = self._from_all_ranks(rows.contiguous().view(torch.uint8), self._counts)
            buffer = torch.zeros(self._capacity, everyones.shape[1], dtype=torch.uint8, device=rows.device)
            buffer[: len(everyones)] = everyones[self._order]
            return buffer.view(rows.dtype)

        scales = received(scales) if scales is not None and config.scale_dim else None
        return received(input), received(weights), scales, received(indices), self._received

    @as_collective
    def combine(
        self, input: Tensor, weights: Any, indices: Tensor, *tuning: Any, **more: Any
    ) -> tuple[Tensor, None]:
        """Each of this rank's tokens gets the sum of what the ranks that received it give back."""
        is_stale = torch.arange(len(self._order), device=input.device) >= self._received
        total = input.new_zeros(len(self._order), input.shape[1], dtype=torch.float32)
        total[self._order] = input[: len(total)].float().masked_fill(is_stale[:, None], 0)
        dist.all_reduce(total, group=self._group)
        own = total.split(self._counts)[self.config.rank]
        out = input.new_zeros(self.config.max_num_inp_token_per_rank, input.shape[1])
        out[: len(own)] = own
        return out, None
