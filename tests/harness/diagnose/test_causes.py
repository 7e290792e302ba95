import json
from pathlib import Path

import pytest

from tests.harness.diagnose import logs
from tests.harness.diagnose.failing_logs import FAILURES
from tests.harness.diagnose.healthy_logs import HEALTHY
from tests.harness.diagnose.logs import UP, traceback
from vrepro.diagnose import LogReader, diagnose_bytes, make_cause

CASES = Path(__file__).parents[1] / "cases"


def cause_of(log, failed=False):
    return diagnose_bytes(log.encode(), failed).cause


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_gets_its_kind_and_title(name):
    failure, reader = FAILURES[name], LogReader()
    reader.feed(failure.log.encode())
    cause = reader.diagnosis().cause
    assert cause.kind == failure.kind
    assert failure.title in cause.title
    assert reader.fatal == failure.fatal


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_log_has_no_cause_and_is_never_fatal(name):
    reader = LogReader()
    for line in HEALTHY[name].encode().splitlines(keepends=True):
        reader.feed(line)
        assert not reader.fatal
    assert reader.diagnosis().cause is None


def test_different_bugs_have_different_signatures():
    assert len({cause_of(failure.log).signature for failure in FAILURES.values()}) == len(FAILURES)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("RuntimeError: HIP error: invalid argument", "torch.AcceleratorError: CUDA error: invalid argument"),
        (logs.OOM, "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB"),
        (
            "RuntimeError: shape '[4, 16]' is invalid for size 9",
            "RuntimeError: shape '[2, 8, 64]' is invalid for size 77",
        ),
        ("KeyError: 'model.layers.3.gate'", "KeyError: 'model.layers.41.gate'"),
        ("KeyError: 'cmpl-9f3ab2-0'", "KeyError: 'cmpl-00c1de77-3'"),
        ("OSError: bad file /a/b/c.bin at 0x7f12", "OSError: bad file /srv/x/y/z.bin at 0x55aa01"),
    ],
)
def test_wordings_of_one_bug_share_a_signature(one, other):
    assert cause_of(logs.in_worker(one)).signature == cause_of(logs.in_worker(other, rank=5)).signature


def test_a_cause_names_its_ranks_files_and_lines():
    error = "IndexError: out of range"
    cause = cause_of(UP + "".join(logs.in_worker(error, "vllm/x/y.py:pick", rank=rank) for rank in (6, 2)))
    assert cause.ranks == [2, 6]
    assert cause.files[0] == "vllm/x/y.py"
    assert cause.excerpt.endswith(error)
    assert "pid=" not in cause.excerpt


@pytest.mark.parametrize(
    ("frames", "error", "kind"),
    [
        ([], "AssertionError: got 'HIP out of memory' and Permission denied", "python_exception"),
        (
            ["vllm/v1/attention/ops/x.py:mask"],
            "RuntimeError: Found no NVIDIA driver here",
            "python_exception",
        ),
        (["vllm/v1/worker/w.py:init_device"], "RuntimeError: Found no NVIDIA driver here", "environment"),
        ([], "RuntimeError: Found no NVIDIA driver here", "environment"),
    ],
)
def test_a_failed_script_is_judged_by_its_last_traceback(frames, error, kind):
    cause = cause_of(
        logs.CAUGHT + "checking\n" + traceback(["/p/probe.py:<module>", *frames], error), failed=True
    )
    assert cause.kind == kind
    assert error in cause.title


def test_a_failed_script_without_a_traceback_is_titled_by_its_last_line():
    assert cause_of("starting\nonly 3 of 8 rows match\n", failed=True).title == "only 3 of 8 rows match"
    assert cause_of("starting\nonly 3 of 8 rows match\n") is None


def test_a_known_failure_makes_a_request_traceback_count():
    log = UP + logs.in_request("ValueError: no grammar")
    assert cause_of(log) is None
    assert "no grammar" in cause_of(log, failed=True).title
    assert cause_of(UP, failed=True) is None


def test_error_lines_that_name_no_known_failure_are_reported():
    log = (
        UP
        + logs.logged(logs.CORE, "ERROR", "The flux is low")
        + "loader error: odd section\n"
        + logs.reply(200)
    )
    assert diagnose_bytes(log.encode()).unplaced == ["The flux is low", "loader error: odd section"]
    for name in ("sigterm", "a client prints a prompt", "nccl chatter"):
        assert not diagnose_bytes(HEALTHY[name].encode()).unplaced


@pytest.mark.parametrize("line", ["==== 3 failed, 9 passed in 2s ====", "[rank0]:[E101 Group.cpp:1] odd"])
def test_a_bare_sign_of_failure_is_not_called_healthy(line):
    assert diagnose_bytes(f"{line}\n".encode()).unplaced


@pytest.mark.parametrize(
    ("line", "title"),
    [
        ("OSError: [Errno 28] No space left on device: '/a/b'", None),
        ("(Worker) ... KeyError: 'q'", "KeyError: 'q'"),
        ("ERROR tests/test_a.py - KeyError: 'q'", "KeyError: 'q' (in test_a.py:<module>)"),
    ],
)
def test_the_title_of_one_pasted_line(line, title):
    assert cause_of(f"{line}\n").title == (title or line)


def test_a_client_of_ours_that_runs_out_of_descriptors_blames_the_machine():
    log = traceback(["lm_eval/__main__.py:<module>"], "OSError: [Errno 24] Too many open files")
    assert cause_of(log, failed=True).kind == "environment"


def test_the_harness_own_causes_ignore_numbers_but_not_kinds():
    signature = make_cause("stall", "No token for 120 s on rank 3").signature
    assert signature == make_cause("stall", "No token for 7.5 s on rank 0").signature
    assert signature != make_cause("expectation", "No token for 120 s on rank 3").signature


@pytest.mark.parametrize("colon", ["", ":"])
@pytest.mark.parametrize(
    "after",
    ["```\nThanks!", "[W102 10:00:00.1 Group.cpp:9] Warning: leaked", "/a/b.py:3: UserWarning: leaked"],
)
def test_what_follows_a_bare_exception_is_not_its_message(colon, after):
    frame = '  File "/vllm/a.py", line 1, in f\n    assert x'
    log = f"Traceback (most recent call last):\n{frame}\nAssertionError{colon}"
    assert diagnose_bytes(f"{log}\n{after}\n".encode()).cause.title == "AssertionError: assert x (in f)"


def test_the_labelled_logs():
    groups = set()
    for path in sorted([*CASES.rglob("*.log"), *CASES.parent.glob("reports/logs/*.log")]):
        wanted, found = json.loads(path.with_suffix(".json").read_text()), diagnose_bytes(path.read_bytes())
        assert (found.cause.kind if found.cause else "none") == wanted["kind"], path.name
        assert all(part.lower() in found.cause.title.lower() for part in wanted["title_has"]), path.name
        assert found.facts.kv_cache_gib == wanted["kv_cache_gib"], path.name
        assert found.facts.kv_cache_tokens == wanted["kv_cache_tokens"], path.name
        groups.add((wanted["group"], found.cause and found.cause.signature))
    assert (
        len(groups) == len({group for group, _ in groups}) == len({signature for _, signature in groups}) > 1
    )
