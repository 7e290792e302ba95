"""The stand-ins' own checks, and the watch on cache slots."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vrepro_backends.emulation.aiter import attention as aiter_attention
from vrepro_backends.emulation.aiter import indexer as aiter_indexer
from vrepro_backends.emulation.aiter import moe as aiter_moe
from vrepro_backends.emulation.aiter.table import FP8
from vrepro_backends.emulation.memory_check.faults import MemoryCheckError
from vrepro_backends.emulation.memory_check.overwrites import SlotOwners
from vrepro_backends.emulation.vllm_ops import attention as triton_ops
from vrepro_backends.emulation.vllm_ops import cache as cache_ops
from vrepro_backends.emulation.vllm_ops import layers as compiled

ONE = torch.ones(1)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def write_mla(*slots, rows=None):
    cache = torch.zeros(2, 4, 3)
    rows = torch.arange(1.0, len(slots) + 1)[:, None].expand(-1, 3) if rows is None else rows
    cache_ops.concat_and_cache_mla(rows[:, :2], rows[:, 2:], cache, ints(*slots), "auto", ONE)
    return cache


def write_flash(slot):
    rows, cache = torch.ones(1, 1, 2), torch.zeros(2, 4, 1, 2)
    cache_ops.reshape_and_cache_flash(rows, rows, cache, cache.clone(), ints(slot), "auto", ONE, ONE)


def gather(block, length=4):
    cache_ops.cp_gather_cache(torch.zeros(2, 4, 3), torch.zeros(8, 3), ints([block]), ints(0, length), 1)


def decode(slot, end=1):
    q, out = torch.ones(1, 16, 8).bfloat16(), torch.zeros(1, 16, 4)
    aiter_attention.mla_decode_fwd(
        q, torch.ones(6, 1, 1, 8).bfloat16(), out, ints(0, 1), ints(0, end), ints(slot), ONE, 1
    )


def paged_logits(block, length=16):
    q, cache = torch.ones(1, 1, 2, 16).to(FP8), torch.zeros(2, 16, 1, 20, dtype=torch.uint8)
    aiter_indexer.deepgemm_fp8_paged_mqa_logits(
        q, cache, torch.ones(1, 2), torch.zeros(1, 64), ints(length), ints([block]), 64, KVBlockSize=16
    )


def triton_decode(block):
    q, cache = torch.ones(1, 2, 8), torch.ones(2, 4, 1, 8)
    triton_ops.decode_attention_fwd(
        q, cache, cache, q.clone(), torch.zeros(1, 2), ints([block]), ints(3), ONE, 1, 1.0, 4
    )


def rotate(position):
    compiled.rotary_embedding(ints(position).long(), torch.ones(1, 4), None, 4, torch.ones(5, 4), True)


def top_k(end):
    compiled.top_k_per_row_prefill(torch.ones(1, 4), ints(0), ints(end), ints([0, 0]), 1, 4, 1, 2)


def route(expert):
    aiter_moe.fused_moe(
        torch.ones(1, 16).half(),
        torch.ones(2, 32, 16),
        torch.ones(2, 16, 16),
        torch.ones(1, 1),
        ints([expert]),
    )


@pytest.mark.parametrize(
    ("call", "good", "bad", "kernel"),
    [
        (write_mla, [7, -1], [8], "store in concat_and_cache_mla"),
        (write_flash, [7, -1], [8], "store in reshape_and_cache_flash"),
        (gather, [0, 1], [-1, 2], "load in cp_gather_cache"),
        (lambda length: gather(1, length), [4], [5], "load in cp_gather_cache"),
        (decode, [0, 5], [-1, 6], "load in mla_decode_fwd"),
        (lambda end: decode(0, end), [1], [2], "load in mla_decode_fwd"),
        (paged_logits, [0, 1], [-1, 2], "load in deepgemm_fp8_paged_mqa_logits"),
        (lambda length: paged_logits(1, length), [16], [17], "load in deepgemm_fp8_paged_mqa_logits"),
        (triton_decode, [0, 1], [-1, 2], "load in decode_attention_fwd"),
        (rotate, [0, 4], [-1, 5], "load in rotary_embedding"),
        (top_k, [4], [5], "load in top_k_per_row_prefill"),
        (route, [-1, 1], [-2, 2], "load in fused_moe"),
    ],
)
def test_a_stand_in_takes_the_last_good_index_and_reports_the_first_bad_one(call, good, bad, kernel):
    for index in good:
        call(index)
    for index in bad:
        with pytest.raises(MemoryCheckError, match=f"Out-of-bounds {kernel}\n"):
            call(index)


def test_two_tokens_in_one_slot_are_reported_unless_they_are_padding_or_equal():
    assert write_mla(-1, 5, -1).sum() == 6
    assert write_mla(0, 0, rows=torch.ones(2, 3)).sum() == 3
    with pytest.raises(MemoryCheckError, match=r"Tokens 0 and 2 .* slot 5"):
        write_mla(5, 6, 5)


def step(owners, *requests, slots=None):
    """Each request is its row of the block table, its first position, and its number of tokens."""
    plain = [
        row[at // 4] * 4 + at % 4 for row, first, count in requests for at in range(first, first + count)
    ]
    batch = SimpleNamespace(
        query_start_loc=ints(0, *(count for _, _, count in requests)).cumsum(0),
        seq_lens=ints(*(first + count for _, first, count in requests)),
        block_table_tensor=ints(*(row for row, _, _ in requests)),
        slot_mapping=ints(*plain),
    )
    owners.step(batch, np.array(slots or plain))


@pytest.fixture
def owners():
    owners = SlotOwners("Builder", 4)
    step(owners, ([1, 2, 3], 0, 6))
    return owners


def test_decoding_rewriting_and_reusing_blocks_are_no_overwrites(owners):
    step(owners, ([1, 2, 3], 6, 3), ([1, 4, 0], 4, 2))  # the second shares a prefix
    step(owners, ([1, 2, 3], 7, 2))  # draft tokens were rejected
    step(owners, ([1, 2, 3], 9, 1), ([5, 1, 0], 0, 8))  # block 1 has left a sliding window
    step(owners, ([0, 0, 0], 0, 2), slots=[0, 0])  # padding
    step(owners, ([6, 0, 0], 0, 1), slots=[8])  # nobody needs block 2 any more


@pytest.mark.parametrize(
    ("requests", "slots", "when"),
    [
        ([([1, 2, 3], 6, 2)], [10, 10], "the same step"),
        ([([7, 0, 0], 0, 1), ([7, 0, 0], 0, 1)], None, "the same step"),
        ([([1, 2, 3], 6, 1)], [9], "an earlier step"),
        ([([1, 2, 3], 6, 1), ([7, 0, 0], 0, 1)], [10, 5], "an earlier step"),
    ],
)
def test_a_slot_that_a_live_token_holds_is_not_given_again(owners, requests, slots, when):
    with pytest.raises(MemoryCheckError, match=f"(?s)one cache slot by Builder.*in {when}"):
        step(owners, *requests, slots=slots)
