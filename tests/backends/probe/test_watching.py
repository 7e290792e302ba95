"""What a probe can watch: calls of AITER, and tensors on the wrong device."""

from unittest.mock import Mock

import pytest
import torch

from vrepro_backends import probe


def test_aiter_calls_are_listed_by_name_and_still_run():
    import aiter

    before = aiter.grouped_topk
    weights, ids = torch.empty(1, 2), torch.empty(1, 2, dtype=torch.int32)
    with probe.aiter_calls() as calls:
        aiter.grouped_topk(torch.arange(8.0)[None], weights, ids, 2, topk_group=1, need_renorm=True)

    (call,) = calls
    assert (call.name, call.arguments["num_expert_group"], call.arguments["topk_group"]) == (
        "grouped_topk",
        2,
        1,
    )
    assert sorted(call.arguments["topk_ids"][0].tolist()) == [6, 7]
    assert aiter.grouped_topk is before


def test_a_stray_tensor_is_named_with_its_maker_and_made_at_home():
    def hard_coded():
        return torch.ones(2, device="cuda")

    with probe.stray_tensors() as outer:
        torch.ones(2, device=probe.device())
        with probe.stray_tensors() as inner:
            made = hard_coded()

    assert made.device == probe.device()
    assert [(stray.device, stray.function) for stray in inner] == [("cuda", "hard_coded")]
    assert outer == inner


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_only_a_probe_on_a_cpu_gets_the_cpus_runtime(kind, monkeypatch):
    from vllm.platforms import current_platform

    monkeypatch.setattr(probe.rank, "device", lambda: torch.device(kind))
    monkeypatch.setattr(probe.rank, "_describe_runtime", described := Mock())
    monkeypatch.setattr(current_platform, "set_device", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        probe.rank._start_rank.__wrapped__()
    assert described.called == (kind == "cpu")
