"""Whole logs of real vLLM on an NVIDIA H100 with an MI355X described. Only their folders were changed."""

import lzma
from pathlib import Path

import pytest

from vrepro.diagnose import LogReader, diagnose_bytes

FAULTS = ["bundled-mutation", "upstream-mutation"]


def log(name):
    return lzma.decompress((Path(__file__).with_name("h100") / f"serve-{name}.log.xz").read_bytes())


@pytest.mark.parametrize(
    ("name", "graphs"),
    [("bundled-piecewise", {"piecewise": 6}), ("upstream-both", {"piecewise": 6, "full": 4})],
)
def test_a_healthy_log_has_its_graphs_and_no_cause(name, graphs):
    found = diagnose_bytes(log(name))
    assert (found.cause, found.facts.memory_faults, found.facts.graphs) == (None, 0, graphs)
    assert found.facts.kv_cache_tokens > 100_000


def test_a_fault_counts_once_and_has_one_signature_wherever_it_surfaces():
    found = [diagnose_bytes(log(name)) for name in FAULTS]
    assert {(one.cause.kind, one.facts.memory_faults) for one in found} == {("gpu_memory_fault", 1)}
    assert "illegal memory access" in found[0].cause.title
    assert found[0].cause.signature == found[1].cause.signature


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_fatal_once_its_first_report_is_in(name):
    text, reader = log(name), LogReader()
    start = text.rfind(b"\n", 0, text.index(b" ERROR ")) + 1
    end = text.index(b"\n", text.index(b"AsyncLLM output_handler failed"))
    reader.feed(text[:start])
    assert not reader.fatal
    reader.feed(text[start : end + 1])
    assert reader.fatal


def test_late_compiles_are_read_only_where_vllm_watched_for_them():
    assert "_localize_aiter_prefill_topk_kernel" in diagnose_bytes(log("upstream-warmed")).facts.late_kernels
    assert diagnose_bytes(log("upstream-both")).facts.late_kernels is None
