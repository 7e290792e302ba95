"""The Triton top-k against a sort."""

import pytest
import torch

from tests.backends.triton.support import (
    POISON,
    assert_best_columns,
    ints,
    needs_gpu,
    poisoned,
    randn,
    runs_kernels,
)
from vrepro_backends.ops.triton import indexer
from vrepro_backends.ops.triton.group_topk import GROUP, room_for_maxima, select_by_groups
from vrepro_backends.ops.triton.indexer import topk_per_row
from vrepro_backends.ops.triton.target import tuning

pytestmark = runs_kernels


@pytest.fixture(autouse=True, params=["whole-rows", "split-rows"])
def either_kernel(request, monkeypatch):
    """Rows are split when they are fewer than the compute units."""
    monkeypatch.setattr(indexer, "compute_units", lambda: 1000 if request.param == "split-rows" else 1)


VALUES = {
    "normal": lambda x: x,
    "negative": lambda x: -x.abs(),
    "ties": lambda x: x.round(),
    "all-equal": torch.zeros_like,
    "last-bits": lambda x: 1 + (x * 20).round() * 2**-23,
    "huge-range": lambda x: x.sign() * (x * 25).exp(),
    "mostly-masked": lambda x: x.masked_fill(x < 2.3, -torch.inf),
    "infinities": lambda x: x.masked_fill(x > 2, torch.inf),
}


def check(logits, starts, ends, k):
    columns = torch.arange(logits.shape[1], device=logits.device)
    outside = (columns < starts[:, None]) | (columns >= ends[:, None])
    around = poisoned(len(logits), k + 1, dtype=torch.int32)
    out = topk_per_row(logits.masked_fill(outside, torch.nan), starts, ends, around[:, :k])
    assert_best_columns(out, logits.masked_fill(outside, -torch.inf), starts)
    assert (around[:, k] == POISON).all()


@pytest.mark.parametrize("values", VALUES)
def test_ragged_rows_hold_exactly_their_best(values):
    starts, ends = ints([0, 7, 7, 9, 3, 3, 3, 4000]), ints([4500, 2100, 7, 2, 102, 103, 104, 9999])
    check(VALUES[values](randn(8, 4500)), starts, ends, k=100)


@pytest.mark.parametrize("k", [1, 2500])
def test_k_below_and_above_a_tile(k):
    check(randn(2, 5000), ints([0, 0]), ints([5000, 10]), k)


def test_a_long_row_of_like_values_does_not_overflow_the_counters():
    check(1 + randn(1, 17_000).sigmoid(), ints([0]), ints([17_000]), k=9000)


def test_the_earliest_of_equals_win():
    out = topk_per_row(randn(1, 3000).fill_(2), ints([5]), ints([3000]), poisoned(1, 4, dtype=torch.int32))
    assert out.tolist() == [[0, 1, 2, 3]]


def test_equals_at_the_border_are_taken_from_the_earliest_parts():
    logits = randn(1, 9000).fill_(0)
    logits[0, ::1000], logits[0, 8500] = 1, 2
    out = topk_per_row(logits, ints([0]), ints([9000]), poisoned(1, 6, dtype=torch.int32))
    assert out.tolist() == [[0, 1000, 2000, 3000, 4000, 8500]]


def test_nan_logits_still_give_distinct_columns_in_range():
    logits = randn(2, 300)
    logits[0], logits[1, ::2] = torch.nan, -torch.nan
    out = topk_per_row(logits, ints([0, 0]), ints([300, 300]), poisoned(2, 200, dtype=torch.int32))
    for row in out:
        columns = row[row != -1]
        assert len(columns) >= 150
        assert ((columns >= 0) & (columns < 300)).all()
        assert (columns.diff() > 0).all()


def check_by_groups(logits, ends, k):
    """It must give the very columns of the plain kernel, ties included."""
    outside = torch.arange(logits.shape[1], device=logits.device) >= ends[:, None]
    out, expected = poisoned(2, len(logits), k, dtype=torch.int32)
    best = logits.masked_fill(outside, -torch.inf).unflatten(1, (-1, GROUP.value)).amax(dim=2)
    maxima = room_for_maxima(logits.shape[1], out).fill_(torch.nan)
    maxima[:, : best.shape[1]] = best.masked_fill(outside[:, :: GROUP.value], torch.nan)
    logits = logits.masked_fill(outside, torch.nan)
    select_by_groups(logits, maxima, logits.shape[1], ends, out, tuning().group_topk)
    assert torch.equal(out, topk_per_row(logits, 0 * ends, ends, expected))


@pytest.mark.parametrize("values", [*VALUES, "rising"])
def test_selecting_by_groups_first_changes_nothing(values):
    change = VALUES.get(values, lambda x: x.sort().values)
    check_by_groups(change(randn(5, 4504)), ints([4504, 1201, 1200, 0, 3333]), k=100)


def test_other_dtypes_are_refused():
    with pytest.raises(ValueError, match="float32"):
        topk_per_row(randn(1, 8).half(), ints([0]), ints([8]), poisoned(1, 2, dtype=torch.int32))


@needs_gpu
@pytest.mark.parametrize("values", ["normal", "ties"])
def test_large_rows_of_a_million(values):
    check(VALUES[values](randn(3, 2**20)), ints([0, 1, 500_000]), ints([2**20, 2049, 999_999]), k=2048)
    check_by_groups(VALUES[values](randn(3, 2**20)), ints([2**20, 30_001, 999_999]), k=2048)
