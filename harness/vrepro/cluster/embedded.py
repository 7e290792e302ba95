"""A Ray of our own on this machine: on loopback, behind a token, and ended with us."""

import contextlib
import os
import secrets
import sys
import threading
import time
from pathlib import Path

from vrepro.cluster.api import RayApi, RayError
from vrepro.cluster.nodes import ACCELERATOR_LABEL
from vrepro.errors import RunCancelledError
from vrepro.gpus import ACCELERATORS, CUDA, HIP, ROCR, Gpus, visible_gpus
from vrepro.node.job.spec import OPEN_LABEL, OPEN_VARIABLE
from vrepro.process.ports import free_ports
from vrepro.process.scratch import LONGEST_FOR_RAY, short_temp_folder
from vrepro.process.tree import ProcessTree

_START_SECONDS = 600
# Some of Ray's limits have no setting, such as 30 s for its raylet. Another try finds its files cached.
_STARTS = 3
_DASHBOARD_CRASHED = b"failed with the following error:"
_LIMITS_IN_SECONDS = (
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT",
    "RAY_gcs_server_port_wait_time_s",
    "RAY_raylet_start_wait_time_s",
    "RAY_worker_register_timeout_seconds",
)
# Jobs do not use the Ray Client's server, which takes a second to start and has no switch.
_RAY_COMMAND = f"""\
import gc; gc.disable()
import ray._private.node, ray.scripts.scripts
ray._private.node.Node.start_ray_client_server = lambda node: None
ray._private.ray_constants.SETUP_WORKER_FILENAME = {str(Path(__file__).with_name("setup_worker.py"))!r}
ray.scripts.scripts.main()
"""
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # running out of memory is for the run to report
    # On an overloaded machine, slow is not dead.
    **dict.fromkeys(_LIMITS_IN_SECONDS, str(_START_SECONDS)),
    "RAY_agent_register_timeout_ms": str(_START_SECONDS * 1000),
}


def ray_environment(home: Path, token: str) -> dict[str, str]:
    # Without this file in its home, Ray asks cloud metadata addresses where it runs, usage reports or not.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("RAY_") and name not in ("PYTHONDONTWRITEBYTECODE", ROCR)
    }
    from_real_home = {
        "PYTHONUSERBASE": str(Path.home() / ".local"),
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
    }
    # The dashboard makes a socket in TMPDIR, and never removes it.
    ours = {"HOME": str(home), "TMPDIR": str(home), "RAY_AUTH_TOKEN": token}
    return from_real_home | inherited | _SETTINGS | ours


def _start_command(folder: Path, dashboard_port: int, client_port: int, gpus: Gpus) -> list[str]:
    options = {
        "node-ip-address": "127.0.0.1",
        "port": 0,
        "log-color": "false",
        "include-dashboard": "true",  # unless asked for by name, it may fail without failing the start
        "dashboard-host": "127.0.0.1",
        "dashboard-port": dashboard_port,
        "dashboard-agent-listen-port": 0,
        "ray-client-server-port": client_port,
        "min-worker-port": 0,
        "max-worker-port": 0,
        "temp-dir": folder,
        "plasma-directory": folder,
        "object-store-memory": 80_000_000,  # Ray's least; we store no objects
        "include-log-monitor": "false",
        "num-cpus": len(os.sched_getaffinity(0)),
        "num-gpus": gpus.count,
    }
    labels = [f"{OPEN_LABEL}=true"] if os.environ.get(OPEN_VARIABLE) == "1" else []
    if gpus.name in ACCELERATORS:
        labels.append(f"{ACCELERATOR_LABEL}={ACCELERATORS[gpus.name].ray_type}")
    if labels:
        options["labels"] = ",".join(labels)
    switches = ["--head", "--disable-usage-stats", "--no-monitor"]
    arguments = [f"--{name}={value}" for name, value in options.items()]
    return [sys.executable, "-P", "-c", _RAY_COMMAND, "start", *switches, *arguments]


class EmbeddedRay:
    def __init__(self, gpus: Gpus) -> None:
        self._folder = short_temp_folder(LONGEST_FOR_RAY)
        self._output = bytearray()
        self.token = secrets.token_hex(32)
        port, client_port = free_ports(2)
        self.api = RayApi(f"http://127.0.0.1:{port}", self.token)
        env = ray_environment(self._folder, self.token)
        env["RAY_health_check_failure_threshold"] = "1000"  # Its only node cannot be lost.
        if gpus.vendor == "amd":  # Ray refuses ROCR's variable, and reads one of the others.
            env |= dict.fromkeys((HIP, CUDA), ",".join(visible_gpus()[1]))
        command = _start_command(self._folder, port, client_port, gpus)
        self._tree = ProcessTree(
            command, self._output.extend, env=env, cwd=self._folder, removes=self._folder
        )

    def wait_until_ready(self, cancel: threading.Event | None = None) -> None:
        """`ray start` returns once its daemons are up; the keeper adopts them."""
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline and not (exit_code := self._tree.wait(0.1)):
            if cancel and cancel.is_set():
                raise RunCancelledError("the job was stopped while Ray started")
            if crash := self._dashboard_crash():
                self._output += crash
                break
            if exit_code == 0:
                with contextlib.suppress(RayError):
                    if self.api.live_nodes():
                        return
                if not self._tree.processes():
                    break
                time.sleep(0.1)
        output = self._output.decode(errors="replace")[-3000:]
        raise RayError(f"the embedded Ray did not start; see its output below, or use --address\n{output}")

    def _dashboard_crash(self) -> bytes | None:
        """A dashboard that has crashed may not exit, and Ray then waits for it until its time is up."""
        log = self._folder / "session_latest" / "logs" / "dashboard.log"
        with contextlib.suppress(OSError):
            return log.read_bytes().partition(_DASHBOARD_CRASHED)[2]
        return None

    def stop(self) -> None:
        self._tree.stop(grace=0)  # it holds nothing that is worth a slow shutdown


def start_ray(gpus: Gpus, cancel: threading.Event | None = None, tries: int = _STARTS) -> EmbeddedRay:
    ray = EmbeddedRay(gpus)
    try:
        ray.wait_until_ready(cancel)
    except BaseException as error:
        ray.stop()
        if isinstance(error, RayError) and tries > 1:
            return start_ray(gpus, cancel, tries - 1)
        raise
    return ray
