"""The Triton cache write against the torch one, bit for bit."""

import pytest
import torch

from tests.backends.triton.support import DEVICE, FP8, randn, runs_kernels
from vrepro_backends.ops import paging as reference
from vrepro_backends.ops.triton.paging import write_kv

pytestmark = runs_kernels


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("groups", "dims"), [(2, (80, 64)), (1, (512, 64)), (1, (512, 0))])
def test_only_the_slots_are_written(dtype, groups, dims):
    # One row more than there are slots, as when a piecewise graph pads the batch.
    rows = (100 * randn(6, groups, sum(dims))).bfloat16().split(dims, dim=-1)
    slots, scales = torch.tensor([17, -1, 3, 47, -1], device=DEVICE), torch.tensor([0.37, 2.0], device=DEVICE)
    before = randn(3, 2, groups, 16, sum(dims), dtype=dtype)
    ours, expected = before.clone(), before.clone()
    for write, pool in ((write_kv, ours), (reference.write_kv, expected)):
        write(*rows, *pool[:, 1].transpose(1, 2).split(dims, dim=-1), slots, *scales)
    assert ours.float().equal(expected.float())
    assert (ours.float() != before.float()).any(dim=-1).sum() == 3 * groups


def test_rows_of_another_size_are_refused():
    rows, cache = randn(1, 1, 8), randn(1, 16, 1, 16)
    with pytest.raises(ValueError, match="do not match the caches"):
        write_kv(rows, rows, cache, cache, torch.zeros(1, dtype=torch.int64, device=DEVICE))
