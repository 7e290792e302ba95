"""A ragged batch as vLLM describes it. Each program finds its own request, so no step builds an index."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_SEARCH = tl.constexpr(512)  # requests compared at once


class Sequences(NamedTuple):
    block_table: torch.Tensor  # [requests, blocks]
    query_starts: torch.Tensor  # [requests + 1]
    seq_lens: torch.Tensor  # [requests], the queries included

    @property
    def requests(self) -> int:
        return min(len(self.block_table), len(self.query_starts) - 1, len(self.seq_lens))


@triton.jit
def find_request(
    query_starts: tl.tensor, seq_lens: tl.tensor, requests: tl.tensor, token: tl.tensor
) -> tl.tuple:
    """The request that holds `token`, one past its last token, and its number of keys.

    Tokens after the last request only pad the batch. They count as one more request, with no keys.
    """
    request, end, length = 0, 2**30, 0
    for first in range(0, requests, _SEARCH):
        indices = first + tl.arange(0, _SEARCH)
        real = indices < requests
        # All three loads are independent, so the search waits for memory once.
        starts = tl.load(query_starts + indices, mask=real, other=0).to(tl.int32)
        ends = tl.load(query_starts + indices + 1, mask=real, other=0).to(tl.int32)
        lengths = tl.load(seq_lens + indices, mask=real, other=0).to(tl.int32)
        holds = (starts <= token) & (token < ends)
        request += tl.sum(tl.where(holds, indices, 0))
        end = tl.minimum(end, tl.min(tl.where(holds, ends, 2**30)))
        length += tl.sum(tl.where(holds, lengths, 0))
    return tl.cast(request, tl.int64), end, length
