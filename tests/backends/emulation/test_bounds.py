"""The memory check, on kernels launched as a script launches them."""

import json

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from vrepro_backends.emulation.memory_check.faults import MemoryCheckError

seeded = settings(derandomize=True, max_examples=30, deadline=None, database=None)
sizes = st.integers(1, 600)
dtypes = st.sampled_from([torch.uint8, torch.bfloat16, torch.int32, torch.float64])


def neighbours(size, dtype=torch.int32):
    """Three allocations that lie side by side, and the memory that holds them."""
    memory = torch.zeros(3 * size * dtype.itemsize, dtype=torch.uint8).numpy()
    return memory, [torch.frombuffer(part, dtype=dtype) for part in memory.reshape(3, -1)]


@triton.jit
def fill(out, first, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + first + at, 1, mask=at < count)


def launch_fill(out, first, count, block=64):
    fill[(triton.cdiv(count, block) + 1,)](out, first, count, BLOCK=block)


@seeded
@given(sizes, dtypes, st.sampled_from([1, 64, 512]))
def test_masked_lanes_may_point_anywhere(size, dtype, block):
    _, (before, out, after) = neighbours(size, dtype)
    launch_fill(out, 0, size, block)
    assert out.all() and not before.any() and not after.any()


@seeded
@given(sizes, dtypes, st.sampled_from([(-1, "before the start"), (1, "past the end")]))
def test_one_element_outside_is_caught_and_never_written(size, dtype, case):
    shift, side = case
    _, (before, out, after) = neighbours(size, dtype)
    with pytest.raises(MemoryCheckError, match=rf"store in fill\n.*\(1 elements\) {side}"):
        launch_fill(out, shift, size)
    assert not before.any() and not after.any()


@seeded
@given(sizes, dtypes, st.data())
def test_a_store_wholly_inside_a_live_neighbour_is_caught(size, dtype, data):
    memory, tensors = neighbours(size, dtype)
    for tensor in tensors:
        tensor.data_ptr()
    offset = data.draw(st.integers(0, size - 1)) + data.draw(st.sampled_from([-size, size]))
    with pytest.raises(MemoryCheckError):
        launch_fill(tensors[1], offset, 1)
    assert not memory.any()


@seeded
@given(sizes, st.data())
def test_a_view_may_reach_all_of_its_allocation_and_no_more(size, data):
    whole, start = torch.zeros(size), data.draw(st.integers(0, size - 1))
    launch_fill(whole[start::3], -start, size)
    assert whole.all()
    with pytest.raises(MemoryCheckError):
        launch_fill(whole[start::3], -start, size + 1)


@triton.jit
def through_table(table, offsets, out, AS_INTEGER: tl.constexpr):
    which = tl.program_id(0)
    address, offset = tl.load(table + which), tl.load(offsets + which)
    lanes = tl.arange(0, 2)[None, :] + tl.arange(0, 2)[:, None] * 0
    if AS_INTEGER:
        pointers = (offset * 4 + address + lanes * 4).to(tl.pointer_type(tl.int32))
    else:
        pointers = address.to(tl.pointer_type(tl.int32)) + offset + lanes
    tl.store(out + which, tl.max(tl.load(tl.reshape(tl.trans(pointers), [4]))))


@pytest.mark.parametrize("as_integer", [False, True])
def test_a_pointer_from_a_table_is_held_to_its_own_tensor(as_integer):
    _, tensors = neighbours(8)
    for number, tensor in enumerate(tensors):
        tensor.fill_(number)
    table, out = torch.tensor([tensor.data_ptr() for tensor in tensors]), torch.zeros(3, dtype=torch.int32)
    through_table[(3,)](table, torch.tensor([6, 0, 3]), out, as_integer)
    assert out.tolist() == [0, 1, 2]
    with pytest.raises(MemoryCheckError, match=r"\(4 elements\) past the end .* \(8,\) int32"):
        through_table[(3,)](table, torch.tensor([10, 0, 3]), out, as_integer)


@pytest.mark.parametrize("lose", [lambda holder: holder.clear(), lambda holder: holder[0].resize_(1 << 24)])
def test_a_pointer_to_freed_memory_is_caught(lose):
    holder = [torch.zeros(1 << 20, dtype=torch.int32)]
    table, offsets, out = torch.tensor([holder[0].data_ptr() + (1 << 21)]), torch.tensor([0]), torch.zeros(1)
    lose(holder)
    with pytest.raises(MemoryCheckError, match="was freed"):
        through_table[(1,)](table, offsets, out, False)


@triton.jit
def either(first, second, offset, use_first):
    tl.store(tl.where(use_first > tl.arange(0, 2), first, second) + offset, 1)


def test_each_lane_is_held_to_the_tensor_that_was_chosen_for_it():
    long, short = torch.zeros(8), torch.zeros(2)
    either[(1,)](long, short, 5, 2)
    with pytest.raises(MemoryCheckError, match="`second`"):
        either[(1,)](long, short, 5, 1)


@triton.jit
def atomics(counts, at, SWAP: tl.constexpr):
    if SWAP:
        tl.atomic_cas(counts + at, 0, 1)
    else:
        tl.atomic_add(counts + at, 1)


@pytest.mark.parametrize("swap", [False, True])
def test_atomics_are_checked(swap):
    memory, (_, counts, _) = neighbours(4)
    atomics[(1,)](counts, 3, swap)
    with pytest.raises(MemoryCheckError, match="atomic in atomics"):
        atomics[(1,)](counts, 4, swap)
    assert memory.sum() == 1


@triton.jit
def tile(source, out, rows, CHECKED: tl.constexpr):
    block = tl.make_block_ptr(source, (rows, 4), (4, 1), (0, 0), (4, 4), (1, 0))
    tl.store(out, tl.sum(tl.load(tl.advance(block, (4, 0)), boundary_check=CHECKED)))


@pytest.mark.filterwarnings("ignore:tl.make_block_ptr")
def test_a_block_pointer_is_safe_only_with_a_true_boundary_check():
    source, out = torch.ones(6, 4), torch.zeros(1)
    tile[(1,)](source, out, 6, (0,))
    assert out.item() == 8
    for rows, checked in [(6, (1,)), (7, (0,))]:
        with pytest.raises(MemoryCheckError, match="load in tile"):
            tile[(1,)](source, out, rows, checked)


@triton.jit
def narrow_offset(cache, block, stride):
    tl.store(cache + block * stride, 1)


@triton.jit
def wide_offset(cache, block, stride: tl.int64):
    tl.store(cache + block * stride, 1)


def test_offsets_wrap_at_32_bits_where_a_gpus_would():
    cache = torch.empty(5 << 30, dtype=torch.uint8)  # whose pages are never touched
    with pytest.raises(MemoryCheckError, match="before the start"):
        narrow_offset[(1,)](cache, 3, 1 << 30)
    wide_offset[(1,)](cache, 3, 1 << 30)
    narrow_offset[(1,)](cache, 2, 1 << 31)  # too large for 32 bits, so Triton passes it in 64
    assert (cache[3 << 30], cache[4 << 30]) == (1, 1)


@triton.jit
def read_row(table, row):
    return tl.load(table + row * 4 + tl.arange(0, 4))


@triton.jit
def sum_row(table, out, row):
    tl.store(out, tl.sum(read_row(table, row)))


def test_the_report_says_where_and_how_far(tmp_path, monkeypatch):
    monkeypatch.setenv("VREPRO_EVENTS", str(tmp_path / "events"))
    with pytest.raises(MemoryCheckError):
        sum_row[(1,)](torch.zeros(3, 4), torch.zeros(1), 5)
    event = json.loads((tmp_path / "events").read_text().splitlines()[-1])
    assert (event["event"], event["title"], event["rank"]) == (
        "memory_fault",
        "Out-of-bounds load in sum_row",
        0,
    )
    what, source, outer, caller, *_, caveat = event["excerpt"].splitlines()
    assert "48 bytes (12 elements) past the end" in what and "`table`, a (3, 4) float32 tensor" in what
    assert source.endswith("in read_row: return tl.load(table + row * 4 + tl.arange(0, 4))")
    assert "in sum_row" in outer
    assert caller.endswith("sum_row[(1,)](torch.zeros(3, 4), torch.zeros(1), 5)")
    assert "may or may not fault" in caveat
