"""However a log was collected, saved or shuffled, its signature stays."""

import bz2
import gzip
import json
import lzma
import random
import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.diagnose import logs
from tests.harness.diagnose.failing_logs import FAILURES
from tests.harness.diagnose.healthy_logs import HEALTHY
from vrepro.diagnose import LogReader, UnreadableLog, diagnose_bytes

STAMP = "2026-03-04T05:06:07.123456789Z"
WRAPPERS = {
    "docker": lambda line: f"{STAMP} {line}",
    "docker json": lambda line: json.dumps({"log": line + "\n", "stream": "stderr", "time": STAMP}),
    "compose": lambda line: f"vllm-1  | {line}",
    "cri": lambda line: f"{STAMP} stderr F {line}",
    "cri, split": lambda line: f"{STAMP} stderr P {line[:25]}\n{STAMP} stderr F {line[25:]}",
    "kubectl": lambda line: f"[pod/vllm-0/server] {STAMP} {line}",
    "slurm": lambda line: f" 3: {line}",
    "mpi": lambda line: f"[1,0]<stderr>:{line}",
    "journal": lambda line: f"Mar  4 05:06:07 node-7 vllm[12]: {line}",
    "journal json": lambda line: json.dumps({"_PID": "12", "MESSAGE": line}),
    "ray": lambda line: f"\x1b[36m(Runner pid=7, ip=10.0.0.1)\x1b[0m {line}",
    "github": lambda line: f"test\tRun server\t{STAMP} {line}",
    "gitlab": lambda line: f"{STAMP} 01E \x1b[0K{line}",
    "buildkite": lambda line: f"\x1b_bk;t=1772600767000\x07{line}",
    "jenkins": lambda line: f"[{STAMP}] {line}\r",
    "colours as text": lambda line: f"^[[0;36m{line}^[[0m",
    "progress bar": lambda line: f"Loading:  50%|#####     | 1/2 [00:01<00:01,  1.0it/s]\r{line}",
    "markdown quote": lambda line: f"> {line}",
    "indented": lambda line: f"    {line}",
    "unknown": lambda line: f"<job 17 on n4> {line}",
}
seeded = settings(derandomize=True, max_examples=50, deadline=None, database=None)
failures = st.sampled_from([failure.log for failure in FAILURES.values()])


def signature(log):
    cause = diagnose_bytes(log.encode() if isinstance(log, str) else log).cause
    return cause and cause.signature


def wrapped(log, wrapper):
    return "".join(WRAPPERS[wrapper](line) + "\n" for line in log.splitlines())


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_changes_no_verdict(wrapper):
    every = {name: failure.log for name, failure in FAILURES.items()} | HEALTHY
    if wrapper == "unknown":  # learned from a traceback, which these lack
        every = {
            name: log for name, log in every.items() if not re.match(r"pytest's|an exception right", name)
        }
    assert [name for name, log in every.items() if signature(wrapped(log, wrapper)) != signature(log)] == []


@seeded
@given(
    failures, st.sampled_from(["slurm", "compose", "ray"]), st.sampled_from(["docker", "cri", "docker json"])
)
def test_wrappers_stack(log, inner, outer):
    assert signature(wrapped(wrapped(log, inner), outer)) == signature(log)


@seeded
@given(failures, st.integers(1, 99_999))
def test_renumbering_changes_no_signature(log, shift):
    numbers = r"(pid=|line |\.py:|_TP|VllmWorker-|node-|0x7f|SeqNum=|allocate |version 0\.|\[rank)(\d+)"
    changed = re.sub(numbers, lambda found: f"{found[1]}{(int(found[2]) + shift) % 9973}", log)
    assert signature(changed.replace(logs.SITE, f"/home/u{shift}/src")) == signature(log)


@seeded
@given(st.randoms(use_true_random=False), st.booleans())
def test_interleaving_changes_no_signature(chance, with_prefixes):
    frames = ["vllm/moe.py:route"]
    culprits = [logs.in_worker("IndexError: no such expert", *frames, rank=rank) for rank in (2, 3, 5)]
    if not with_prefixes:
        bare = logs.traceback([*logs.STEP, *frames], "IndexError: no such expert")
        culprits = [logs.prefixed(f"[rank{rank}]: ", bare) for rank in (2, 3, 5)]
    others = [
        logs.PEER_GONE,
        logs.WATCHDOG,
        logs.DEAD,
        logs.died(2),
        logs.reply(200) * 5,
        "[aiter] note\n" * 5,
    ]
    writers = [text.splitlines(keepends=True) for text in culprits + others]
    turns = [writer for writer in writers for _ in writer]
    chance.shuffle(turns)
    cause = diagnose_bytes((logs.UP + "".join(writer.pop(0) for writer in turns)).encode()).cause
    assert (cause.signature, cause.ranks) == (signature(culprits[0]), [2, 3, 5])


@seeded
@given(failures, st.integers(1, 400))
def test_chunks_and_early_questions_change_nothing(log, size):
    data, reader = log.replace("\n", "\r\n").encode(), LogReader()
    for count, start in enumerate(range(0, len(data), size)):
        reader.feed(data[start : start + size])
        if count in (3, 7):
            reader.diagnosis()
    assert reader.diagnosis() == diagnose_bytes(log.encode())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_encodings_and_compression(encoding, pack):
    log = logs.in_worker("KeyError: 'größe'")
    assert "größe" in diagnose_bytes(pack(log.encode(encoding))).cause.title


@pytest.mark.parametrize("data", [gzip.compress(logs.UP.encode())[:-12], b"PK\x03\x04 and so on"])
def test_a_broken_or_foreign_container_is_refused(data):
    with pytest.raises(UnreadableLog):
        diagnose_bytes(data)


def test_random_bytes_hide_no_cause_and_make_none():
    noise = random.Random(0).randbytes(500_000)
    assert signature(noise) is None
    assert signature(noise + b"\n" + logs.FAULT.encode() + noise) == signature(logs.FAULT)


def test_an_endless_line_takes_little_memory_and_keeps_its_end():
    reader, chunk = LogReader(), b"x" * 1_000_000
    tracemalloc.start()
    for _ in range(30):
        reader.feed(chunk)
    reader.feed(logs.FAULT.encode())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000
    assert reader.diagnosis().cause.kind == "gpu_memory_fault"


def test_a_flood_of_other_errors_hides_no_cause():
    names = (f"{first}{second}" for first in "ghijklmnop" for second in "ghijklmnopqrstuvwxyz")
    flood = "".join(
        logs.logged(logs.API, "ERROR", logs.traceback(["a.py:f"], f"KeyError: {n}")) for n in names
    )
    failure = FAILURES["memory in the indexer"].log
    assert signature(flood + failure + flood) == signature(failure)
