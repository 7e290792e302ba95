"""Pooled indexer keys, as in Glm5Next: one cached key stands for each run of `pool` tokens.

A request keeps the raw keys and gates of its latest tokens in a ring, `[blocks, 2, ring, D]`, so that
a pool can be finished in a later step than the one that began it. Nothing here waits for the device.
"""

import torch

from vrepro_backends.ops.paging import write_slots


def hadamard(vectors: torch.Tensor) -> torch.Tensor:
    """The orthonormal Walsh-Hadamard rotation of the last axis, whose length is a power of two."""
    dim, rotated = vectors.shape[-1], vectors.float()
    for level in range(dim.bit_length() - 1):
        low, high = rotated.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        rotated = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return rotated * dim**-0.5


def pooled_keys(keys: torch.Tensor, gates: torch.Tensor, position_bias: torch.Tensor) -> torch.Tensor:
    """One rotated key for each pool of `keys [P, pool, D]`, mixed dim by dim by a softmax of the gates."""
    mixed = ((gates.float() + position_bias).softmax(dim=1) * keys.float()).sum(dim=1)
    return hadamard(mixed.to(keys.dtype)).to(keys.dtype)


def pool_members(
    last_tokens: torch.Tensor, batch: torch.Tensor, ring: torch.Tensor, ring_slots: torch.Tensor, pool: int
) -> torch.Tensor:
    """The rows `[P, pool, D]` of the pools that end at `last_tokens [P]`.

    Each comes from `batch [T, D]` if this step has it, else from `ring [blocks, ring, D]`. Token `t`
    has the place `ring_slots[t]` in the ring, whose block also tells one request from the next.
    """
    size = ring.shape[1]
    back = torch.arange(pool - 1, -1, -1, device=batch.device)
    tokens, own = last_tokens[:, None] - back, ring_slots[last_tokens, None].clamp(min=0)
    in_batch = (tokens >= 0) & (ring_slots[tokens.clamp(min=0)] // size == own // size)
    return torch.where(
        in_batch[..., None], batch[tokens.clamp(min=0)], ring[own // size, (own - back) % size]
    )


def remember(batch: torch.Tensor, ring: torch.Tensor, ring_slots: torch.Tensor) -> None:
    """Keep each request's latest rows of `batch` in its ring."""
    # A token that the same step would overwrite is left out, since the order of writes is not defined.
    overwritten = torch.zeros_like(ring_slots, dtype=torch.bool)
    overwritten[: -ring.shape[1]] = ring_slots[: -ring.shape[1]] == ring_slots[ring.shape[1] :]
    write_slots(ring, ring_slots.masked_fill(overwritten, -1), batch)


def tokens_of_pools(pools: torch.Tensor, positions: torch.Tensor, pool: int) -> torch.Tensor:
    """The positions in the chosen `pools [T, K]`, then in each query's unfinished pool; -1 for none."""
    within = torch.arange(pool, device=pools.device)
    chosen = (pools[..., None] * pool + within).masked_fill_(pools[..., None] < 0, -1)
    recent = (positions[:, None] + 1) // pool * pool + within[:-1]
    return torch.cat([chosen.flatten(1), recent.masked_fill_(recent > positions[:, None], -1)], dim=1)
