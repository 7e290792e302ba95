import functools
import inspect

import psutil
import pytest
import torch

from vrepro_backends.emulation.device.memory import ledger
from vrepro_backends.emulation.modes.cpu import matmul
from vrepro_backends.emulation.modes.cpu.memory import counted
from vrepro_backends.gpus import GIB

zeros = functools.partial(counted, inspect.unwrap(torch.zeros))


def test_a_cache_larger_than_the_host_costs_only_what_is_touched():
    resident, before = psutil.Process().memory_info().rss, ledger.allocated
    cache = zeros((16, GIB // 2), dtype=torch.bfloat16, device="cpu")
    cache[-1, -1] = 3
    assert cache[-1, -2:].tolist() == [0, 3]
    assert ledger.allocated - before == 16 * GIB
    assert psutil.Process().memory_info().rss - resident < GIB // 8


def test_memory_is_counted_until_its_last_view_is_gone():
    before = ledger.allocated
    view = zeros(GIB, dtype=torch.uint8)[:8]
    assert ledger.allocated == before + GIB
    del view
    assert ledger.allocated == before


def test_more_than_the_gpu_has_is_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError, match=r"300\.00 GiB"):
        zeros(300 * GIB, dtype=torch.uint8)


@pytest.mark.parametrize("rows", [3, 40, 3000])
def test_widened_products_are_fp32_products_rounded_once(rows):
    generator = torch.Generator().manual_seed(0)
    left = torch.randn(2, rows, 96, generator=generator).bfloat16()
    right = torch.randn(2, 96, 200, generator=generator).bfloat16()
    exact = left.float() @ right.float()
    out = torch.empty(rows, 2, 200, dtype=torch.bfloat16).transpose(0, 1)
    matmul.batched(torch.bmm, left, right, out=out)
    torch.testing.assert_close(out, exact.bfloat16())
    torch.testing.assert_close(matmul.linear(torch.nn.functional.linear, left, right[0].T)[0], out[0])
    torch.testing.assert_close(matmul.batched(torch.mm, left[0], right[0], out_dtype=torch.float32), exact[0])
