"""Which GPUs a machine has, against files laid out as the amdgpu driver's are."""

import pytest

from tests.support.driver import make_driver
from vrepro import gpus
from vrepro.errors import UnfitNodeError
from vrepro.gpus import BEFORE_GRANT, CUDA, HIP, ROCR
from vrepro.node.health.hardware import allocate_gpus
from vrepro.scenario import Scenario


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def machine(variables=(), **driver):
        for name, path in make_driver(tmp_path, **driver).items():
            monkeypatch.setattr(gpus, name, path)
        for name in gpus.VISIBILITY_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        for name, value in dict(variables).items():
            monkeypatch.setenv(name, value)
        return gpus.visible_gpus()

    return machine


def needing(count):
    return Scenario(name="s", model="m", needs={"gpus": count, "accelerator": ["MI355X"]})


@pytest.mark.parametrize(("device_id", "name"), [(0x75B3, "MI355X"), (0x75B0, "MI350X"), (0x74B5, "MI300X")])
def test_a_virtual_function_is_its_gpu(device_id, name, machine):
    assert str(machine(device_id=device_id)[0]) == f"8×{name}"


def test_a_partition_does_not_pass_for_the_whole_gpu(machine):
    found, _ = machine(compute_units=32)
    assert found.name == "MI355X partition of 32 CUs" and gpus.is_amd(found.name)
    with pytest.raises(UnfitNodeError, match="partition"):
        allocate_gpus(needing(8))


@pytest.mark.parametrize(
    ("variables", "ids"),
    [
        ({HIP: "4,5"}, "45"),
        ({CUDA: "4,5"}, "45"),
        ({ROCR: "5,4"}, "54"),
        ({ROCR: "4,5,6,7", HIP: "1,2"}, "56"),
        ({ROCR: "4,5", CUDA: "0,1"}, "45"),
        ({HIP: "1", CUDA: "2"}, "1"),
        ({ROCR: "GPU-ab03000000000000,GPU-AB06"}, "36"),
        ({HIP: "0,9,1"}, "0"),
        ({HIP: "-1"}, ""),
        ({ROCR: ""}, ""),
    ],
)
def test_hidden_gpus_are_left_out_as_rocm_does(variables, ids, machine):
    assert machine(variables)[1] == list(ids)


def test_a_gpu_without_a_render_node_has_no_number(machine, tmp_path):
    machine()
    (tmp_path / "dev/dri/renderD128").unlink()
    assert gpus.local_gpus().count == 7 and gpus.render_nodes(["0"]) == {"0": "renderD136"}


@pytest.mark.parametrize(
    ("before", "written", "ids"),
    [
        ({HIP: "4,5,6,7"}, {CUDA: "3,1"}, "57"),
        ({HIP: "4,5,6,7"}, {HIP: "7,5"}, "57"),
        ({CUDA: "4,5,6,7"}, {HIP: "3,1"}, "57"),
        ({CUDA: "4,5,6,7"}, {CUDA: "7,5"}, "57"),
        ({ROCR: "4,5,6,7"}, {CUDA: "3,1"}, "57"),
        ({ROCR: "4,5,6,7", HIP: "2,3"}, {HIP: "3"}, "7"),
        ({HIP: "4,5"}, {}, "45"),
    ],
)
def test_a_grant_is_read_from_the_variable_that_ray_wrote(before, written, ids, machine):
    kept = {key: before.get(value[1:], value) for key, value in BEFORE_GRANT.items()}
    machine(before | kept | written)
    assert allocate_gpus(needing(len(ids))).ids == tuple(ids)


@pytest.mark.parametrize("variables", [{}, {ROCR: "4,5", CUDA: "2"}])
def test_a_job_with_no_grant_or_a_hidden_gpu_takes_none(variables, machine):
    machine(BEFORE_GRANT | variables)
    with pytest.raises(UnfitNodeError):
        allocate_gpus(needing(1))
