"""Graphs on a CPU follow HIP's rules."""

import pytest
import torch
import triton
import triton.language as tl

from vrepro_backends.emulation import steps
from vrepro_backends.emulation.device import graphs, streams
from vrepro_backends.emulation.memory_check.faults import MemoryCheckError


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.delenv("VREPRO_EVENTS", raising=False)


def captured(function):
    graph = graphs.CUDAGraph()
    with streams.Stream():
        graph.capture_begin()
        try:
            return graph, function()
        finally:
            graph.capture_end()


@triton.jit
def add_to(values, amount, SIZE: tl.constexpr):
    places = values + tl.arange(0, SIZE)
    tl.store(places, tl.load(places) + amount)


def test_a_replay_reads_memory_anew_and_keeps_pythons_values():
    values, settings = torch.ones(4), {"scale": 2, "amount": 10}

    def step():
        result = (values[:, None] * settings["scale"]).flatten() + torch.zeros(4).add_(torch.tensor([1.0]))
        add_to[(1,)](result, settings["amount"], 4)
        return graphs.launch(lambda tensor: tensor * tensor.max().item(), result)

    graph, result = captured(step)
    values.fill_(3)
    settings.update(scale=100, amount=100)
    for _ in range(2):
        graph.replay()
        assert result.tolist() == [17 * 17] * 4


def test_a_tensor_that_was_rebound_is_stale_and_one_that_was_freed_is_a_fault():
    state = {"buffer": (kept := torch.ones(4))}
    graph, result = captured(lambda: state["buffer"] + 1)
    state["buffer"] = torch.zeros(4)
    graph.replay()
    assert result.tolist() == [2] * 4
    del kept
    with pytest.raises(MemoryCheckError, match=r"(?s)freed after its capture.*\(4,\) float32"):
        graph.replay()


def test_indices_that_a_skipped_layer_would_have_replaced_are_no_fault(monkeypatch):
    monkeypatch.setattr(steps, "has_skipped_layer", True)
    state = {"indices": torch.ones(4, dtype=torch.int32)}
    graphs.note_on_gpu(state)
    graph, result = captured(lambda: state["indices"] + 1)
    state.clear()
    graph.replay()
    assert result.tolist() == [2] * 4


def test_memory_that_resizing_has_moved_is_a_fault():
    workspace = torch.ones(4)
    graph, _ = captured(workspace.zero_)
    workspace.resize_(4096)
    with pytest.raises(MemoryCheckError):
        graph.replay()


@pytest.mark.parametrize(
    "read",
    [
        lambda values: values.sum().item(),
        lambda values: graphs.read_by_host(torch.Tensor.tolist, values),
        lambda values: bool((values > 0).any()),
        lambda values: values[values > 0],
        lambda values: values.nonzero(),
        lambda values: streams.current_stream().synchronize(),
    ],
)
def test_the_host_may_not_wait_for_the_gpu_during_a_capture(read):
    values = torch.ones(4)
    with pytest.raises(RuntimeError, match="HIP error: operation not permitted when stream is capturing"):
        captured(lambda: read(values))
    assert not streams.is_current_stream_capturing()


def test_the_host_may_read_its_own_tensors():
    lengths = torch.tensor([3, 5])
    assert captured(lambda: lengths.max().item())[1] == 5


def test_the_default_stream_can_neither_capture_nor_work_meanwhile():
    with streams.default_stream(), pytest.raises(RuntimeError, match="non-default stream"):
        graphs.CUDAGraph().capture_begin()
    values = torch.ones(4)

    def on_default_stream():
        with streams.default_stream():
            values.add_(1)

    with pytest.raises(RuntimeError, match="legacy stream"):
        captured(on_default_stream)


def test_memory_that_a_replay_does_not_write_holds_garbage():
    def step():
        values, indices = torch.empty(4), torch.empty(4, dtype=torch.int32)
        values[:2], indices[:2] = 1, 1
        return values, indices

    graph, (values, indices) = captured(step)
    graph.replay()
    assert values.isnan().tolist() == (indices > 1 << 30).tolist() == [False, False, True, True]


def test_a_splitting_op_runs_its_python_at_each_replay(monkeypatch):
    settings = {"amount": 1}

    @torch.library.custom_op("test_graphs::shift", mutates_args=())
    def shift(values: torch.Tensor) -> torch.Tensor:
        return values + settings["amount"] * values.max().item()

    monkeypatch.setattr(graphs, "splitting_ops", {"test_graphs::shift"})
    values = torch.ones(2)
    graph, result = captured(lambda: shift(values * settings["amount"]) * 2)
    settings["amount"] = 10
    graph.replay()
    assert result.tolist() == [22, 22]
