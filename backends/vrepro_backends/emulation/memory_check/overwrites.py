"""Watches the slots that each step's attention metadata names, whichever kernel then writes them.

A token is known by its position and by the block that its request's block table has for that position.
It is live while a request of the batch has that block there, and has come past that position.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from vrepro_backends import events
from vrepro_backends.patching import change

from .. import steps
from ..device import work
from .faults import MemoryCheckError, fault

_NULL_BLOCK = 0  # vLLM gives it to padding, and never to a request


class Token(NamedTuple):
    position: int
    block: int

    def __str__(self) -> str:
        return f"position {self.position:,} in block {self.block:,}"


class SlotOwners:
    """Which token each slot of one cache was last given to."""

    def __init__(self, writer: str, block_size: int) -> None:
        self._writer, self._block_size = writer, block_size
        self._owners: dict[int, Token] = {}
        self._fits_table = False

    def step(self, batch: Any, slots: np.ndarray) -> None:
        """`batch` is vLLM's common attention metadata, and `slots` has the slot of each of its tokens."""
        starts, table = batch.query_start_loc.numpy(), batch.block_table_tensor.numpy()
        contexts = batch.seq_lens.numpy()[: len(starts) - 1] - np.diff(starts)
        tokens = np.flatnonzero(slots[: starts[-1]] >= 0)
        requests = np.searchsorted(starts, tokens, side="right") - 1
        positions = contexts[requests] + tokens - starts[requests]
        columns = positions // self._block_size
        # A ring of recent tokens has one block, and reuses its slots on purpose.
        has_block = (positions >= 0) & (columns < table.shape[1])
        blocks = np.where(has_block, table[requests, np.where(has_block, columns, 0)], _NULL_BLOCK)
        real = blocks > _NULL_BLOCK
        tokens, positions, blocks = tokens[real], positions[real], blocks[real]
        # Context parallelism and some compressed caches count positions otherwise.
        plain_slots = blocks.astype(np.int64) * self._block_size + positions % self._block_size
        self._fits_table |= bool((batch.slot_mapping.numpy()[tokens] == plain_slots).any())

        written: dict[int, Token] = {}
        for slot, token in zip(
            slots[tokens].tolist(), map(Token, positions.tolist(), blocks.tolist()), strict=True
        ):
            if slot in written:
                raise self._fault(slot, token, written[slot], "in the same step")
            earlier = self._owners.get(slot, token)
            if earlier != token and self._is_lost(earlier, token, table, contexts):
                raise self._fault(slot, token, earlier, "in an earlier step")
            written[slot] = token
        self._owners |= written

    def _is_lost(self, earlier: Token, token: Token, table: np.ndarray, contexts: np.ndarray) -> bool:
        column = earlier.position // self._block_size
        # A block that has left a sliding window stays in the table, while it is handed out anew.
        is_reused_block = earlier.block == token.block and column != token.position // self._block_size
        if not self._fits_table or is_reused_block or column >= table.shape[1]:
            return False
        return bool(((table[: len(contexts), column] == earlier.block) & (contexts > earlier.position)).any())

    def _fault(self, slot: int, token: Token, other: Token, when: str) -> MemoryCheckError:
        return fault(
            f"Two live tokens are written to one cache slot by {self._writer}",
            [
                f"Slot {slot:,} is given to the token at {token}.",
                f"It was given to the token at {other} {when}, and a request still needs that one.",
            ],
        )


def _watch(builder: Any) -> None:
    block_size = getattr(builder, "kernel_block_size", None) or builder.kv_cache_spec.block_size
    owners, build = SlotOwners(type(builder).__name__, block_size), builder.build
    signature = inspect.signature(build)
    has_slots = any(kind.__name__ == "AttentionSpec" for kind in type(builder.kv_cache_spec).__mro__)

    @functools.wraps(build)
    def watched(*args: Any, **kwargs: Any) -> Any:
        metadata = build(*args, **kwargs)
        if steps.is_serving:
            batch = list(signature.bind(*args, **kwargs).arguments.values())[1]
            # From 0.36.0 on, most backends write to the batch's own slots, and their metadata has none.
            slots = getattr(metadata, "slot_mapping", batch.slot_mapping if has_slots else None)
            if isinstance(slots, torch.Tensor):
                with work.counted_in(None):
                    owners.step(batch, slots.numpy())
        return metadata

    change(builder, "build", watched, "attention metadata says which slot each token is written to.")


def watching(create: Callable[..., None], group: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    create(group, vllm_config, *args, **kwargs)
    # The slots are then those of all ranks' tokens, and the batch is this rank's alone.
    if vllm_config.parallel_config.prefill_context_parallel_size > 1:
        events.unchecked("With prefill context parallelism, overwritten cache slots were not looked for.")
        return
    for builder in group.metadata_builders:
        _watch(builder)
