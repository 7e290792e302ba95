"""A Ray cluster on this machine whose nodes have their own network, host name, folders and /dev/shm.

The nodes have no route to anywhere else. They declare GPUs that they do not have.
"""

import contextlib
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.command import still_alive, wait_until
from vrepro.builds import PINNED_RELEASE, prepare_build
from vrepro.builds.cache import Cache
from vrepro.builds.environments import pinned_python
from vrepro.builds.releases import release_tree
from vrepro.builds.sources import release_sources
from vrepro.cluster.api import RayApi, RayError
from vrepro.cluster.embedded import ray_environment
from vrepro.gpus import ACCELERATORS
from vrepro.node.job.spec import OPEN_LABEL
from vrepro.node.parts.connectors import nixl_folder, router_folder
from vrepro.process.scratch import LONGEST_FOR_RAY, short_temp_folder
from vrepro.process.tree import ProcessTree

MODELS = ("MI350X", "MI355X", "MI355X")
_ENTER = """\
set -e
hostname "$1"; mount -t tmpfs -o size=400m none "$2"; mount -t tmpfs none /dev/shm; mount -t tmpfs none "$3"
echo {} >"$2/ray_bootstrap_config.yaml"; cd "$2"; mkdir -p cache/trees cache/jit
echo "$(date +%s) 0" >cache/.size  # or it would measure what it borrows
ln -s "$4" cache/environments; ln -s "$5" "$6" cache/trees/; ln -s "$7" cache/jit/
shift 7; exec "$@"
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def _is_rays_watcher(process):
    """A shell loop beside each job's supervisor. Cut off from the head, both last as long as the raylet."""
    return any("while kill -s 0 " in " ".join(one.cmdline()) for one in (process, process.parent()) if one)


def why_not_here():
    if not (shutil.which("ip") and shutil.which("unshare")):
        return "needs iproute2 and util-linux"
    is_allowed = (
        subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode == 0
    )
    return None if is_allowed else "needs the right to make namespaces"


class Lab:
    def __init__(self, cpus=4):
        self.folder, self.token, self._cpus = short_temp_folder(LONGEST_FOR_RAY), secrets.token_hex(32), cpus
        self.client_folder = self.folder / "client"
        """No node can see it."""
        self._stem, self._subnet = f"vr{secrets.token_hex(2)}", f"10.213.{secrets.randbelow(250)}"
        self.address = f"http://{self._subnet}.1:8265"
        self.api = RayApi(self.address, self.token)
        self._trees, self._daemons = {}, {}
        self._undo = contextlib.ExitStack()

    def __enter__(self):
        with Cache() as cache:  # the nodes cannot download vLLM's dependencies, so they borrow ours
            self._environments = pinned_python(cache).parents[2]
            router_folder(cache)
            nixl_folder(prepare_build(PINNED_RELEASE, [], cache), cache)
            self._borrowed = [
                release_sources(PINNED_RELEASE, cache),
                release_tree(PINNED_RELEASE, cache),
                cache.entry("jit", f"bytecode-{PINNED_RELEASE}"),
            ]
        with self._undo:
            self._undo.callback(shutil.rmtree, self.folder, ignore_errors=True)
            for name in ("client", "n"):
                (self.folder / name).mkdir()
            self._wire()
            self._undo.callback(self.stop_nodes)
            self.start_nodes()
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def _wire(self):
        ip("link", "add", self._stem, "type", "bridge")
        self._undo.callback(ip, "link", "del", self._stem)
        ip("addr", "add", f"{self._subnet}.254/24", "dev", self._stem)
        ip("link", "set", self._stem, "up")
        for number in range(len(MODELS)):
            name = f"{self._stem}-{number}"
            ip("netns", "add", name)
            self._undo.callback(ip, "netns", "del", name)
            ip("link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", name)
            ip("link", "set", name, "master", self._stem, "up")
            ip("-n", name, "addr", "add", f"{self._subnet}.{number + 1}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", name, "link", "set", link, "up")

    def set_link(self, number, state):
        ip("link", "set", f"{self._stem}-{number}", state)

    def start_nodes(self, numbers=(0, 1, 2)):
        """Node 0 is the head."""
        home = self.folder / "n"
        for number in numbers:
            env = ray_environment(self.folder, self.token) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
            env |= {"HOME": str(home), "TMPDIR": str(home), "VREPRO_CACHE": str(home / "cache")}
            options = [f"--node-ip-address={self._subnet}.{number + 1}", f"--node-name=node-{number}"]
            options += [f"--num-cpus={self._cpus}", "--num-gpus=8", "--object-store-memory=80000000"]
            labels = f"ray.io/accelerator-type={ACCELERATORS[MODELS[number]].ray_type},{OPEN_LABEL}=true"
            options += [f"--labels={labels}"]
            head = ["--head", "--dashboard-host=0.0.0.0", "--no-monitor", f"--temp-dir={home}/r"]
            options += [f"--address={self._subnet}.1:6379"] if number else head
            inside = [
                "ip",
                "netns",
                "exec",
                f"{self._stem}-{number}",
                "unshare",
                "--mount",
                "--uts",
                "sh",
                "-c",
            ]
            inside += [
                _ENTER,
                "sh",
                f"node-{number}",
                str(home),
                str(self.client_folder),
                str(self._environments),
                *map(str, self._borrowed),
            ]
            ray = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
            output = bytearray()
            self._trees[number] = ProcessTree(
                [*inside, *ray, "--include-log-monitor=false", *options], output.extend, env=env
            )
            assert self._trees[number].wait(180) == 0, output.decode()
        wait_until(lambda: self._live_count() == len(self._trees), 120)
        self._daemons |= {number: set(self.processes(number)) for number in numbers}

    def _live_count(self):
        with contextlib.suppress(RayError):
            return len(self.api.live_nodes())

    def stop_nodes(self, numbers=None):
        for number in numbers or list(self._trees):
            self._trees.pop(number).stop(grace=0)

    def processes(self, number):
        """Found by their network namespace, which no process can shed as it can a name or a variable."""
        found = []
        for pid in subprocess.check_output(
            ["ip", "netns", "pids", f"{self._stem}-{number}"], text=True
        ).split():
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(int(pid)))
        return still_alive(found)

    def raylet(self, number):
        return next((one for one in still_alive(self._daemons[number]) if one.name() == "raylet"), None)

    def strays(self, number):
        """All but Ray's daemons, the workers that its raylet keeps, and their watchers."""
        found = []
        for process in set(self.processes(number)) - self._daemons[number]:
            with contextlib.suppress(psutil.Error):
                is_rays = process.parent() in self._daemons[number] and "vrepro.node" not in process.cmdline()
                found += [] if is_rays or _is_rays_watcher(process) else [process]
        return found

    def inside(self, number, path):
        """A path of a node, as this process can reach it."""
        return Path(f"/proc/{min(one.pid for one in self.processes(number))}/root{path}")

    def home(self, number):
        return self.inside(number, self.folder / "n")

    @property
    def variables(self):
        """For a client."""
        return {"RAY_ADDRESS": self.address, "RAY_AUTH_TOKEN": self.token, "no_proxy": f"{self._subnet}.1"}
