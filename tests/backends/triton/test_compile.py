"""Every kernel compiles for the AMD GPUs, fits their shared memory, and is compiled by the first call."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import vrepro_backends

pytestmark = pytest.mark.slow
ATTENTION = {"_attend", "_attend_rows", "_merge", "_write"}
KERNELS = {
    "every-op": ATTENTION | {"_score", "_select", "_select_step", "_select_by_groups", "_route"},
    "other-layers": ATTENTION,
}


@pytest.fixture(scope="module", params=["every-op", pytest.param("other-layers", marks=pytest.mark.extended)])
def calls(request):
    return request.param


@pytest.fixture(scope="module", params=["gfx950", "gfx942"])
def report(request, calls):
    # A process of its own, without the described GPU: the interpreter would replace the compiler.
    env = {name: value for name, value in os.environ.items() if not name.startswith("VREPRO_")}
    env |= {"TRITON_INTERPRET": "0", "PYTHONPATH": str(Path(vrepro_backends.__file__).parents[1])}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), request.param, calls]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_every_kernel_compiles(report, calls):
    names = {kernel["name"] for kernel in report["kernels"] if kernel["binary_bytes"]}
    assert names == KERNELS[calls]


def test_every_kernel_fits_in_shared_memory(report):
    assert [kernel for kernel in report["kernels"] if kernel["shared_bytes"] > report["shared_limit"]] == []


def test_no_kernel_spills_registers(report):
    assert [kernel for kernel in report["kernels"] if kernel["spilled"]] == []


def test_other_sizes_compile_nothing_new(report):
    assert [kernel for kernel in report["kernels"] if kernel["late"]] == []
