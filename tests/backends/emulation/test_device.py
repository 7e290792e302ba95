"""The device under vLLM's own code: streams, events, pinned memory and sleep mode."""

import gc

import pytest
import torch

from vrepro_backends.emulation.device import memory, placement
from vrepro_backends.emulation.memory_check.faults import MemoryCheckError
from vrepro_backends.emulation.vllm_ops.cache import swap_blocks_batch


@pytest.fixture(autouse=True)
def with_vllm():
    import vllm.platforms.rocm  # noqa: F401


def test_streams_are_distinct_and_vllm_follows_the_current_one():
    from vllm.utils.torch_utils import current_stream

    own, side = current_stream(), torch.cuda.Stream()
    assert len({own.cuda_stream, side.cuda_stream, torch.cuda.default_stream().cuda_stream}) == 3
    with torch.cuda.stream(side):
        assert current_stream() is torch.cuda.current_stream() is side
    assert current_stream() is torch.accelerator.current_stream() is own


def test_only_timed_events_that_were_recorded_give_a_time():
    start, end, untimed = torch.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), torch.Event()
    start.record()
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    end.record(), untimed.record()
    assert start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(untimed)


def test_memory_is_pinned_only_where_that_was_asked():
    plain, registered = torch.zeros(8), torch.zeros(8)
    torch.cuda.cudart().cudaHostRegister(registered.data_ptr(), registered.nbytes, 0)
    pinned = (torch.zeros(8, pin_memory=True)[2:], plain.pin_memory(), registered)
    assert all(one.is_pinned() for one in pinned) and not plain.is_pinned()
    torch.cuda.cudart().cudaHostUnregister(registered.data_ptr())
    assert not registered.is_pinned()


def test_vllms_allocator_keeps_weights_through_sleep_and_discards_the_cache():
    from vllm.device_allocator.cumem import CuMemAllocator

    placement.use_gpu()
    gc.collect()  # Going to sleep collects too, which would free what earlier tests left.
    allocator, before = CuMemAllocator.get_instance(), memory.memory_allocated()
    with allocator.use_memory_pool("weights"):
        weights = torch.empty(1 << 20, device="cuda").fill_(3)
    with allocator.use_memory_pool("kv_cache"):
        cache = torch.empty(1 << 20, device="cuda").fill_(5)
    allocator.sleep(("weights",))
    assert memory.memory_allocated() == before and not weights.any()
    allocator.wake_up()
    assert memory.memory_allocated() == before + weights.nbytes + cache.nbytes
    assert (weights == 3).all() and not cache.any()


def test_offloading_copies_by_address_and_a_stray_copy_is_a_fault():
    cache, host = torch.arange(8.0), torch.zeros(4)
    addresses = torch.tensor([cache.data_ptr() + 8]), torch.tensor([host.data_ptr()])
    swap_blocks_batch(*addresses, torch.tensor([16]))
    assert host.tolist() == [2, 3, 4, 5]
    with pytest.raises(MemoryCheckError, match="store"):
        swap_blocks_batch(*addresses, torch.tensor([20]))
