"""The kernel and the stack of a memory fault.

h100/ holds the output of a script that stores far out of bounds, on an NVIDIA H100 with torch 2.11 and
Triton 3.6. All but the unserialized one ran with CUDA_LAUNCH_BLOCKING=1. No log here is from an AMD GPU.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.diagnose.logs import UP, in_worker, logged, worker
from tests.support.command import ROOT, users_env
from vrepro.diagnose import diagnose_bytes
from vrepro.diagnose.fault_site import find_fault_site
from vrepro.runs.fault_rerun import SERIALIZED_LAUNCHES

FAULT = "Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x2. Reason: Unknown.\n"


def recorded(name):
    return (Path(__file__).with_name("h100") / f"{name}.txt").read_bytes()


def launched(kernel, pid):
    return f":3:rocvirtual.cpp           :3351: 952993 us: [pid:{pid} tid: 0x7f{pid}] ShaderName : {kernel}\n"


@pytest.fixture(scope="module")
def aborted():
    script = ROOT / "tests/support/faulting_launch.py"
    command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", sys.executable, "-X", "faulthandler", script]
    return subprocess.run(
        command, env=users_env(**SERIALIZED_LAUNCHES), capture_output=True, text=True
    ).stderr


@pytest.mark.parametrize(
    ("name", "kernel", "call", "in_graph_replay"),
    [
        ("triton", "scatter_rows_kernel", "in write_cache", False),
        ("torch", None, ".fill_(1)", False),
        ("graph", None, "graph.replay()", True),
    ],
)
def test_real_cuda_faults(name, kernel, call, in_graph_replay):
    site = find_fault_site(recorded(name))
    assert (site.kernel, site.in_graph_replay) == (kernel, in_graph_replay)
    assert any(call in line for line in site.stack) and not any("in sample" in line for line in site.stack)


def test_serializing_launches_leaves_the_signature_as_it_was():
    before, after = (diagnose_bytes(recorded(name), True).cause for name in ("triton-unserialized", "triton"))
    assert "in sample" in before.excerpt and before.signature == after.signature


def test_a_workers_first_error_counts_and_not_its_echo():
    first = logged(worker(1), "ERROR", f"WorkerProc hit an exception.\n{recorded('triton').decode()}")
    echo = in_worker("RuntimeError: CUDA error: an illegal memory access was encountered", "vllm/x.py:later")
    assert find_fault_site((UP + first + echo).encode()).kernel == "scatter_rows_kernel"


def test_an_abort_names_the_thread_that_launched_the_kernel(aborted):
    site = find_fault_site(aborted.encode())
    assert site.kernel == "vllm::reshape_and_cache_kernel"
    assert [line.split()[-1] for line in site.stack[-3:]] == ["step", "write_cache", "report_fault"]


def test_the_launches_of_other_ranks_do_not_mislead(aborted):
    other = launched("all_reduce_kernel", 17)
    mixed = re.sub(r"(?=Memory access|, line )", other, aborted)
    assert find_fault_site(mixed.encode()) == find_fault_site(aborted.encode())


def test_an_exception_takes_the_last_launch_of_its_own_process():
    error = in_worker(
        "RuntimeError: HIP error: an illegal memory access was encountered", "vllm/x.py:f", rank=1
    )
    log = UP + launched("older", 91) + launched("gather", 91) + launched("all_reduce", 90) + error
    assert find_fault_site(log.encode()).kernel == "gather"


@pytest.mark.parametrize(("other", "kernel"), [("gather", "gather"), ("all_reduce", None)])
def test_without_a_stack_a_kernel_is_named_only_if_all_ranks_were_in_it(other, kernel):
    site = find_fault_site((launched("gather", 90) + launched(other, 91) + FAULT).encode())
    assert (site.kernel, site.stack) == (kernel, [])


def test_a_log_without_a_fault_has_no_site():
    assert find_fault_site((launched("gather", 90) + in_worker("KeyError: 3")).encode()) is None


def test_a_title_names_the_last_launch_and_the_signature_does_not():
    cause = diagnose_bytes((launched("first", 90) + launched("gather", 90) + FAULT).encode()).cause
    assert cause.title.endswith("(last launched: gather)")
    assert cause.signature == diagnose_bytes(FAULT.encode()).cause.signature
