"""What one run adds to its container: the granted GPUs, shared memory, folders and variables."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

from vrepro.builds.build import Container
from vrepro.builds.images import mount
from vrepro.gpus import render_nodes
from vrepro.node.health.hardware import GpuAllocation
from vrepro.paths import model_cache
from vrepro.scenario import Scenario

_SHARED_MEMORY = "32g"  # its own, so that nothing stays in the node's; only what is used costs memory
# The node's PATH, LD_LIBRARY_PATH and ROCm settings would undo the image's.
_FROM_THE_NODE = re.compile(r"(?i)HF_|(https?|no)_proxy$|OMP_NUM_THREADS$")


def _gpu_options(container: Container, allocation: GpuAllocation, dev: Path = Path("/dev")) -> list[str]:
    if not allocation.ids:
        return []
    if not allocation.on_amd:
        return [f"--device=nvidia.com/gpu={name}" for name in allocation.ids]
    devices = [dev / "kfd", *(dev / "dri" / name for name in render_nodes(allocation.ids).values())]
    groups = sorted({device.stat().st_gid for device in devices if device.exists()})
    return [
        *(f"--device={device}" for device in devices),
        # Rootless Podman keeps the user's groups instead, and refuses to do both.
        *(f"--group-add={group}" for group in groups if not container.is_rootless_podman),
        "--security-opt=seccomp=unconfined",  # ROCm's memory mapping needs calls that the default forbids
    ]


def _rdma_options(scenario: Scenario, dev: Path = Path("/dev")) -> list[str]:
    """A network card moves only memory that is locked in place."""
    if not ((scenario.transfer or scenario.needs.nodes > 1) and (dev / "infiniband").is_dir()):
        return []
    devices = sorted(path for path in (dev / "infiniband").iterdir() if not path.is_dir())
    return [*(f"--device={device}" for device in devices), "--cap-add=IPC_LOCK", "--ulimit=memlock=-1:-1"]


def visible_inside(allocation: GpuAllocation) -> dict[str, str]:
    """The container has only the granted GPUs, which it numbers from 0."""
    inside = ",".join(map(str, range(len(allocation.ids))))
    return dict.fromkeys(allocation.variables, inside) if allocation.ids else allocation.variables


def container_settings(
    scenario: Scenario,
    container: Container,
    allocation: GpuAllocation,
    env: Mapping[str, str],
    ours: set[str],
    writable: Iterable[Path],
    home: Path,
) -> str:
    """For `enter_container`. `ours` names the variables that the scenario and vrepro set."""
    models = model_cache(env)
    written = {*writable, models, *([Path(env["HF_HUB_CACHE"])] if env.get("HF_HUB_CACHE") else [])}
    programs = [step.action for step in scenario.steps if not step.action.sends_traffic]
    read = {Path(path).parent for one in programs for key in one.file_fields if (path := getattr(one, key))}
    read |= {Path(scenario.model)} if scenario.model and Path(scenario.model).is_absolute() else set()
    for folder in (home, *written):
        folder.mkdir(parents=True, exist_ok=True)
    options = [
        *_gpu_options(container, allocation),
        *(_rdma_options(scenario) if allocation.ids else ()),
        f"--shm-size={_SHARED_MEMORY}",
        f"--env=HOME={home}",  # AITER builds its templated kernels there
        f"--env=HF_HOME={models}",
        *(mount(folder, writable=True) for folder in sorted(written)),
        *(mount(folder) for folder in sorted(read - written) if folder.is_dir()),
    ]
    variables = sorted((ours | set(filter(_FROM_THE_NODE.match, env))) - {"HF_HOME"})
    return json.dumps({"name": f"vrepro-{secrets.token_hex(4)}", "options": options, "variables": variables})
