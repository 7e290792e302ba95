"""Runs of real vLLM on an NVIDIA GPU with an MI355X described, as `keep.py` recorded them."""

import json
import lzma
from pathlib import Path

import pytest

from benchmarks.likeness import is_alike, likeness
from vrepro.diagnose import LogReader, diagnose_bytes

RECORDED = Path(__file__).with_name("recorded")
ROWS = json.loads((RECORDED / "table.json").read_text())["rows"]
each_backend = pytest.mark.parametrize("backend", ["bundled", "upstream"])


def log(name):
    return lzma.decompress((RECORDED / name / "server.log.xz").read_bytes())


def replies(name):
    return json.loads(lzma.decompress((RECORDED / name / "replies.json.xz").read_bytes()))


@pytest.mark.parametrize("name", [row["name"] for row in ROWS if not row["name"].endswith("/mutation")])
def test_a_healthy_log_has_no_cause(name):
    found = diagnose_bytes(log(name))
    assert (found.cause, found.facts.memory_faults) == (None, 0)
    assert found.facts.kv_cache_tokens > 100_000


@each_backend
@pytest.mark.parametrize(
    ("case", "graphs", "eager"),
    [
        ("full", {"full": 4}, "eager"),
        ("piecewise", {"piecewise": 6}, "eager"),
        ("both", {"piecewise": 6, "full": 4}, "eager"),
        ("warmed", {"piecewise": 6, "full": 4}, "eager"),
        ("full-unbreakable", {"full": 4}, "eager-unbreakable"),
        ("both-unbreakable", {"full": 4}, "eager-unbreakable"),
        ("dsa", {"piecewise": 6, "full": 4}, "dsa-eager"),
        ("mutation-eager", {}, "eager"),
    ],
)
def test_each_mode_captures_its_graphs_and_answers_like_eager(backend, case, graphs, eager):
    assert diagnose_bytes(log(f"{backend}/{case}")).facts.graphs == graphs
    assert is_alike(likeness(replies(f"{backend}/{case}"), replies(f"{backend}/{eager}")))


@each_backend
@pytest.mark.parametrize("mode", ["full", "piecewise", "both", "full-unbreakable", "both-unbreakable"])
def test_with_fixed_rounding_and_batches_no_token_differs(backend, mode):
    graphs, eager = f"{backend}/exact-{mode}", f"{backend}/exact-eager" + "-unbreakable" * ("-" in mode)
    assert diagnose_bytes(log(graphs)).facts.graphs and not diagnose_bytes(log(eager)).facts.graphs
    assert is_alike(likeness(replies(graphs), replies(eager)), exact=True)


@pytest.mark.parametrize("step", ["prefill-cold", "padded", "queued"])
def test_one_other_token_is_not_exact(step):
    graphs = replies("bundled/exact-both")
    next(reply for reply in graphs if reply["step"] == step)["token_ids"][-1] += 1
    assert not is_alike(likeness(graphs, replies("bundled/exact-eager")), exact=True)


def test_two_empty_replies_do_not_match():
    eager = replies("bundled/eager")
    next(reply for reply in eager if reply["step"] == "prefill-cold").update(token_ids=[], logprobs=[])
    assert not is_alike(likeness(eager, eager))


@pytest.mark.parametrize("case", ["fp8", "dsa-drafts"])
def test_the_bundled_backend_answers_like_eager_in_fp8_and_with_drafts(case):
    assert diagnose_bytes(log(f"bundled/{case}")).facts.graphs == {"piecewise": 6, "full": 4}
    assert is_alike(likeness(replies(f"bundled/{case}"), replies(f"bundled/{case}-eager")))


@pytest.mark.parametrize("step", ["prefill-cold", "padded", "mixed"])
def test_replies_that_went_to_the_wrong_request_are_not_alike(step):
    eager, graphs = replies("bundled/eager"), replies("bundled/both")
    others = [reply for reply in eager if reply["step"] == "fits-128"] * 2
    for reply, other in zip((reply for reply in graphs if reply["step"] == step), others, strict=False):
        length = len(reply["token_ids"])
        reply.update(token_ids=other["token_ids"][:length], logprobs=other["logprobs"][:length])
    assert not is_alike(likeness(graphs, eager))


@each_backend
def test_the_mutation_ends_in_one_memory_fault(backend):
    found = diagnose_bytes(log(f"{backend}/mutation"))
    assert (found.cause.kind, found.facts.memory_faults) == ("gpu_memory_fault", 1)
    assert "illegal memory access" in found.cause.title


@each_backend
def test_the_fault_is_fatal_once_its_first_report_is_in(backend):
    text, reader = log(f"{backend}/mutation"), LogReader()
    start = text.rfind(b"\n", 0, text.index(b" ERROR ")) + 1
    end = text.index(b"\n", text.index(b"AsyncLLM output_handler failed"))
    reader.feed(text[:start])
    assert not reader.fatal
    reader.feed(text[start : end + 1])
    assert reader.fatal


def test_the_fault_has_one_signature_wherever_it_surfaces():
    causes = [diagnose_bytes(log(f"{backend}/mutation")).cause for backend in ("bundled", "upstream")]
    assert causes[0].signature == causes[1].signature


def test_late_compiles_are_read_only_where_vllm_watched_for_them():
    assert "_localize_aiter_prefill_topk_kernel" in diagnose_bytes(log("upstream/warmed")).facts.late_kernels
    assert diagnose_bytes(log("upstream/both")).facts.late_kernels is None
