"""A plain script gets the described GPU from its environment alone."""

import json
import os
import subprocess
import sys

from vrepro_backends.emulation.config import Config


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


def test_a_script_sees_an_mi300x_and_its_tensors_for_cuda_are_made(tmp_path):
    source = """
import torch
from vllm.platforms import current_platform as gpu
print(gpu.is_rocm(), gpu.get_device_name(), gpu.fp8_dtype(), gpu.get_device_total_memory() >> 30)
host = torch.ones(2)
with torch.device("cuda"):
    made = [torch.zeros(2), torch.arange(2, device="cuda:0"), host.cuda(), host.to("cuda", torch.half)]
host += 1
assert all(one.is_cuda for one in made) and sum(made).tolist() == [2, 3]
torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
torch.cuda.synchronize()
"""
    done, events = run_script(source, tmp_path, **Config("MI300X").as_env())
    assert done.stdout.splitlines()[-1] == "True AMD_Instinct_MI300X torch.float8_e4m3fnuz 192"
    assert done.returncode == 0, done.stderr
    assert any("wrong device went unseen" in event.get("what", "") for event in events)


def test_a_device_that_vllm_hard_codes_still_fails_for_inputs_on_the_host(tmp_path):
    source = """
import torch
module = {"__name__": "vllm.ops", "torch": torch}
exec("def mask(like): return torch.ones(len(like), device='cuda')", module)
module["mask"](torch.ones(2))
"""
    done, events = run_script(source, tmp_path)
    assert done.returncode == 1 and "in mask" in done.stderr
    assert "untestable" not in {event["event"] for event in events}


def test_a_script_that_needs_more_is_untestable(tmp_path):
    _, events = run_script("import amdsmi; amdsmi.amdsmi_get_power_info(0)", tmp_path)
    assert events[-1]["event"] == "untestable"
    assert "no stand-in for amdsmi.amdsmi_get_power" in events[-1]["reason"]
