"""Programs of a grid that wait for each other, and those that wait for ever."""

import threading

import pytest
import torch
import triton
import triton.language as tl

from vrepro_backends.emulation.interpreter import launch, schedule
from vrepro_backends.emulation.memory_check.faults import MemoryCheckError
from vrepro_backends.events import UntestableError


def run(kernel, programs, *args, **kwargs):
    threads = threading.active_count()
    try:
        launch.run(kernel, *args, grid=(programs,), warmup=False, **kwargs)
    finally:
        assert threading.active_count() == threads


def zeros(count):
    return torch.zeros(count, dtype=torch.int32)


@triton.jit
def wait_for(address, least, POLL: tl.constexpr):
    if POLL == "atomic":
        while tl.atomic_add(address, 0) < least:
            pass
    elif POLL == "cas":
        while tl.atomic_cas(address, -1, -1) < least:
            pass
    else:
        seen = -1
        while seen < least:
            seen = tl.load(address, volatile=POLL == "volatile")


@triton.jit
def pass_around(values, arrivals, rounds, POLL: tl.constexpr, REACH: tl.constexpr = 0):
    """In each round, every program adds its neighbour's value to its own."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    for turn in range(rounds):
        theirs = tl.load(values + (program + 1) % programs + turn * REACH * (program == 2))
        tl.atomic_add(arrivals, 1)
        wait_for(arrivals, (2 * turn + 1) * programs, POLL)
        if program % 3 != turn % 3:
            tl.store(values + program, tl.load(values + program) + theirs)
        tl.atomic_add(arrivals, 1)
        wait_for(arrivals, (2 * turn + 2) * programs, POLL)


@pytest.mark.parametrize("poll", ["atomic", "cas", "volatile", "plain"])
def test_programs_that_part_ways_meet_at_grid_barriers(monkeypatch, poll):
    monkeypatch.setattr(schedule, "_LONG_LOOP", 20 if poll == "plain" else 10**9)
    values, arrivals = torch.arange(7, dtype=torch.int32), zeros(1)
    expected = values.clone()
    for turn in range(3):
        expected += expected.roll(-1) * (torch.arange(7) % 3 != turn)
    run(pass_around, 7, values, arrivals, 3, poll)
    assert (values.tolist(), arrivals.item()) == (expected.tolist(), 42)


@triton.jit
def count_backwards(counts):
    program = tl.program_id(0)
    if program + 1 < tl.num_programs(0):
        wait_for(counts + program + 1, 1, "volatile")
    tl.atomic_add(counts + program, tl.load(counts + program + 1) + 1)


def test_each_program_may_wait_for_a_later_one():
    counts = zeros(21)
    run(count_backwards, 20, counts)
    assert counts.tolist() == list(range(20, -1, -1))


@triton.jit
def spin(flags, HOW: tl.constexpr):
    if HOW == "flag":
        wait_for(flags + tl.program_id(0) % 2, 1, "atomic")
    elif HOW == "busy":
        while tl.atomic_add(flags, 2) != 1:
            pass
    else:
        number = tl.program_id(0)
        while number >= 0:
            number = (number + 1) % 5


@pytest.mark.parametrize("how", ["flag", "busy", "arithmetic"])
def test_a_kernel_that_spins_for_ever_is_untestable_and_the_next_one_runs(monkeypatch, how):
    monkeypatch.setattr(launch, "PATIENCE_SECONDS", 0.5)
    with pytest.raises(UntestableError, match=r"test_waiting\.spin did not end within 0\.5 s"):
        run(spin, 5, zeros(2), how)
    monkeypatch.undo()
    counts = zeros(4)
    run(count_backwards, 3, counts)
    assert counts.tolist() == [3, 2, 1, 0]


def test_a_barrier_of_more_programs_than_are_resident_never_opens(monkeypatch):
    monkeypatch.setattr(launch, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(schedule, "MAX_RESIDENT", 4)
    with pytest.raises(UntestableError, match="did not end"):
        run(pass_around, 5, zeros(5), zeros(1), 1, "cas")


def test_a_memory_fault_ends_the_programs_that_wait():
    with pytest.raises(MemoryCheckError, match=r"(?s)Out-of-bounds load.*At .* in pass_around: theirs ="):
        run(pass_around, 5, zeros(5), zeros(1), 2, "atomic", REACH=100)
