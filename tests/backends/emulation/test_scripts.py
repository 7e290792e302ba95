"""A plain script gets the described GPU from its environment alone."""

import json
import os
import subprocess
import sys

import pytest


def run_script(source, tmp_path, **variables):
    events = tmp_path / "events"
    events.touch()
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"VREPRO_EVENTS": str(events), **variables}
    done = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True)
    return done, [json.loads(line) for line in events.read_text().splitlines()]


def test_start_up_is_light_and_reports_what_it_set(tmp_path):
    done, events = run_script("import sys; print({'torch', 'vllm', 'numpy'} & set(sys.modules))", tmp_path)
    assert done.stdout.strip() == "set()"
    assert events == [{"event": "environment", "variables": {"TRITON_INTERPRET": "1"}}]


def test_the_rust_frontend_is_turned_off_on_the_record(tmp_path):
    _, [event] = run_script("", tmp_path, VLLM_USE_RUST_FRONTEND="1")
    assert event["variables"]["VLLM_USE_RUST_FRONTEND"] == "0"


def test_a_script_sees_an_mi300x_and_still_cannot_allocate_on_cuda(tmp_path):
    source = """
import torch
from vllm.platforms import current_platform as gpu
print(gpu.is_rocm(), gpu.get_device_name(), gpu.fp8_dtype(), gpu.get_device_total_memory() >> 30)
torch.zeros(1, device="cuda")
"""
    done, events = run_script(source, tmp_path, VREPRO_DESCRIBE="MI300X")
    assert done.stdout.splitlines()[-1] == "True AMD_Instinct_MI300X torch.float8_e4m3fnuz 192"
    assert done.returncode == 1
    assert "untestable" not in {event["event"] for event in events}


@pytest.mark.parametrize(
    ("source", "gpu", "reason"),
    [
        (
            "import amdsmi; amdsmi.amdsmi_get_power_info(0)",
            "MI355X",
            "no stand-in for amdsmi.amdsmi_get_power",
        ),
        ("import amdsmi; amdsmi.amdsmi_get_gpu_asic_info(0)", "H100", "one of MI300X, MI308X"),
    ],
)
def test_a_script_that_needs_more_is_untestable(tmp_path, source, gpu, reason):
    _, events = run_script(source, tmp_path, VREPRO_DESCRIBE=gpu)
    assert events[-1]["event"] == "untestable"
    assert reason in events[-1]["reason"]
