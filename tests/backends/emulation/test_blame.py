import importlib
from unittest.mock import MagicMock

import pytest
import torch

from vrepro_backends.emulation import blame, inventions
from vrepro_backends.emulation.blame import reported_as_untestable
from vrepro_backends.emulation.config import Config
from vrepro_backends.emulation.device import streams
from vrepro_backends.emulation.rows import Table
from vrepro_backends.emulation.vllm_ops import moe as moe_ops
from vrepro_backends.events import UntestableError


def import_missing_name():
    from aiter import no_such_kernel  # noqa: F401


@pytest.mark.parametrize(
    ("reach", "named"),
    [
        (lambda: torch.ops._C.no_such_kernel(), "_C.no_such_kernel"),
        (lambda: importlib.import_module("aiter.ops.no_such_module"), "aiter.ops.no_such_module"),
        (lambda: importlib.import_module("aiter.mla").no_such_kernel, "aiter.mla.no_such_kernel"),
        (import_missing_name, "aiter.no_such_kernel"),
        (lambda: importlib.import_module("mori.cpp"), "mori.cpp"),
        (lambda: streams.Event().ipc_handle(), "cannot emulate Event.ipc_handle"),
    ],
)
def test_what_the_described_gpu_lacks_is_untestable(reach, named):
    with pytest.raises(UntestableError, match=named), reported_as_untestable():
        reach()


def test_so_is_what_loading_a_worker_needs():
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    config = MagicMock()
    config.parallel_config.worker_cls = "aiter.no_such_module.Worker"
    with pytest.raises(UntestableError, match=r"aiter\.no_such_module"):
        WorkerWrapperBase(0).init_worker([{"vllm_config": config}])


def test_the_builds_own_errors_stay_failures():
    with pytest.raises(AttributeError), reported_as_untestable():
        object().record_logical_topk_ready()


@pytest.mark.parametrize(("device", "raised"), [("cuda", NotImplementedError), ("cpu", UntestableError)])
def test_a_dtype_that_torch_lacks_on_a_gpu_is_the_builds_error(device, raised, monkeypatch):
    monkeypatch.setattr(blame, "config", lambda: Config("MI355X", device))
    with pytest.raises(raised), reported_as_untestable():
        raise NotImplementedError("\"addmm_cuda\" not implemented for 'Float8_e4m3fn'")


def capture(work):
    """With the two errors of a capture that waited for the GPU, as an H200 gave them."""
    waits = MagicMock()
    waits.flatten.side_effect = RuntimeError("CUDA error: operation not permitted when stream is capturing")
    with reported_as_untestable():
        try:
            work(waits)
        finally:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


def test_a_spoilt_capture_is_untestable_only_if_a_stand_in_spoilt_it():
    with pytest.raises(UntestableError, match="moe_align_block_size cannot be captured"):
        capture(lambda ids: moe_ops.moe_align_block_size(ids, 4, 2, None, None, None))
    with pytest.raises(RuntimeError, match="previous error"):
        capture(lambda ids: ids.flatten())


@Table("aiter").computes("", hints="hint")
def double(value):
    return value * 2


def test_a_stand_in_drops_hints_and_options_that_are_off():
    assert double(2, hint=5, bias=None, soft_cap=0.0) == 4


@pytest.mark.parametrize("call", [lambda: double(2, bias=torch.ones(1)), lambda: double(2, 3)])
def test_a_stand_in_refuses_what_it_would_get_wrong(call):
    with pytest.raises(UntestableError, match="double"):
        call()


@pytest.mark.parametrize("is_guessed", [False, True])
def test_an_error_is_untestable_only_in_a_function_that_was_given_a_guess(is_guessed, monkeypatch):
    monkeypatch.setattr(inventions, "guesses", {})

    def check():
        if is_guessed:
            inventions.note_guess("an object that another rank sends")
        raise ValueError("it is None")

    with pytest.raises(UntestableError if is_guessed else ValueError), reported_as_untestable():
        check()


@pytest.mark.parametrize("files", [[], [inventions.REMOTE_CODE]])
def test_a_missing_config_key_is_untestable_only_if_the_models_own_class_was_not_at_hand(files, monkeypatch):
    from transformers import LlamaConfig

    monkeypatch.setattr(inventions, "files", lambda: files)
    with pytest.raises(UntestableError if files else AttributeError), reported_as_untestable():
        LlamaConfig().width  # noqa: B018


def test_a_result_of_another_form_than_a_shape_rule_gives_is_untestable(monkeypatch):
    monkeypatch.setattr(inventions, "results", {})
    (table := Table("aiter")).in_place("kernel")
    with pytest.raises(UntestableError, match="other results of kernel"), reported_as_untestable():
        _out, _lse = table[0].skip()
