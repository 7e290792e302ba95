"""Where runs happen: a Ray cluster at an address, or an embedded one that starts when first needed."""

import base64
import os
import shlex
import sys
import threading
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from vrepro.cluster.api import RayApi, dashboard_url, users_token
from vrepro.cluster.bad_nodes import BadNodes
from vrepro.cluster.bundle import BOOTSTRAP, pack
from vrepro.cluster.embedded import EmbeddedRay, start_ray
from vrepro.cluster.lease import Lease, lease_grace
from vrepro.cluster.nodes import ACCELERATOR_LABEL, NODE_LABEL, Node, has_gpus_for, in_words, read_nodes
from vrepro.cluster.queue import Queue
from vrepro.gpus import ACCELERATORS, BEFORE_GRANT, CUDA, HIP, Gpus, local_gpus
from vrepro.node.job.spec import (
    LEASE_VARIABLE,
    OPEN_LABEL,
    ORDER_FILE,
    SECRETS_VARIABLE,
    THREADS_VARIABLE,
    JobSpec,
)
from vrepro.process.scratch import LONGEST_FOR_VLLM, temp_root
from vrepro.scenario import Scenario
from vrepro.scenario.parts import needs_by_job
from vrepro.scenario.schema import Needs
from vrepro.scenario.secrets import split_secrets

# Ray's own three seconds between SIGTERM and SIGKILL are too few for a keeper on a busy node.
_SECONDS_TO_CLEAN_UP = 10


class Cluster:
    """Safe to share between threads."""

    def __init__(self, address: str | None = None) -> None:
        self.address = address or None
        self._token = users_token() if self.address else None
        self._api: RayApi | None = None
        self._embedded: EmbeddedRay | None = None
        self._lock = threading.Lock()
        self.grace = None if self.is_embedded else lease_grace()
        """How long a job's lease lasts. An embedded Ray needs no lease, since it ends with us."""
        self.bad_nodes = BadNodes()
        self.downloaded: set[tuple[str, str]] = set()
        """The nodes, each with a set of files that it is known to have."""
        self.queue = Queue(self.survey, self.bad_nodes.holds)

    @property
    def is_embedded(self) -> bool:
        return self.address is None

    @property
    def api(self) -> RayApi:
        return self.connect()

    def connect(self, cancel: threading.Event | None = None) -> RayApi:
        with self._lock:
            if not self._api and self.address:
                self._api = RayApi(dashboard_url(self.address), self._token)
            elif not self._api:
                self._embedded = start_ray(self._local_gpus, cancel)
                self._api = self._embedded.api
            return self._api

    @cached_property
    def _local_gpus(self) -> Gpus:
        return local_gpus()

    def survey(self) -> list[Node]:
        return read_nodes(self.api.live_nodes(), [] if self.is_embedded else self.api.live_actors())

    def workers(self) -> list[Node]:
        """The live nodes that can take a job; what is in use on them is left out."""
        return [node for node in read_nodes(self.api.live_nodes(), []) if node.fits(Needs())]

    def nodes(self) -> list[Gpus]:
        return [self._local_gpus] if self.is_embedded else [node.gpus for node in self.workers()]

    def lacks(self, needs: Needs) -> str | None:
        """What keeps every node from meeting `needs`; None if one meets them."""
        if needs.nodes > 1:
            return self._lacks_nodes(needs)
        if not needs.gpus or any(has_gpus_for(gpus, needs) for gpus in self.nodes()):
            return None
        wanted = in_words(needs)
        if self.is_embedded:
            return f"needs {wanted}, and this machine has {self._local_gpus}"
        present = ", ".join(sorted(set(map(str, self.nodes()))))
        return f"needs {wanted}, and the cluster's live nodes have: {present}"

    def _lacks_nodes(self, needs: Needs) -> str | None:
        wanted = f"needs {in_words(needs)}"
        if self.is_embedded:
            return f"{wanted}, and this is one machine"
        fitting = [node for node in self.workers() if has_gpus_for(node.gpus, needs)]
        if len(fitting) < needs.nodes:
            return f"{wanted}, and the cluster has {len(fitting)}; add nodes, or lower 'needs.nodes'"
        if (count := sum(node.is_open for node in fitting)) < needs.nodes:
            return (
                f"{wanted}, whose servers listen on the network with no password, and {count} allow that; "
                f"the cluster's owner allows it with `ray start --labels {OPEN_LABEL}=true`"
            )
        return None

    def room_for(self, needs: Needs) -> int:
        """How many such runs fit at once. One without GPUs takes a node, whose cores it will fill."""
        if needs.nodes > 1:
            return 0 if self.is_embedded else sum(node.fits(needs) for node in self.workers()) // needs.nodes
        fitting = [gpus for gpus in self.nodes() if has_gpus_for(gpus, needs)]
        return sum(gpus.count // needs.gpus if needs.gpus else 1 for gpus in fitting)

    def submit(
        self, job_id: str, scenario: Scenario, job_spec: JobSpec, node: Node, lease: Lease | None = None
    ) -> None:
        if not self.is_embedded:
            self.api.require_label_selectors()
        scenario, secrets = split_secrets(scenario)
        bundle = self.api.upload(pack(scenario, job_spec, shares_disk=self.is_embedded))
        variables = self._job_variables(secrets) | ({LEASE_VARIABLE: str(lease)} if lease else {})
        request = job_request(
            job_id, scenario, bundle, variables, node.id, job_spec.team.job if job_spec.team else 0
        )
        if job_spec.task != "run":  # it must get onto a node that is full
            request |= {"entrypoint_num_cpus": 0, "entrypoint_num_gpus": 0}
            request["entrypoint_label_selector"] = {NODE_LABEL: node.id}
        self.api.submit(request)

    def _job_variables(self, secrets: str) -> dict[str, str]:
        # Encoded, or Ray would expand anything in it that looks like a variable.
        variables = {SECRETS_VARIABLE: base64.b64encode(secrets.encode()).decode()}
        variables["RAY_JOB_STOP_WAIT_TIME_S"] = str(_SECONDS_TO_CLEAN_UP)
        # Users of vLLM's Ray executor set these, and Ray then does not tell a job which GPUs it has.
        variables |= {f"RAY_EXPERIMENTAL_NOSET_{name}": "" for name in (HIP, CUDA)} | BEFORE_GRANT
        if self.is_embedded:  # our Ray has folders of its own, but the job needs the user's
            variables |= {"HOME": str(Path.home()), "TMPDIR": temp_root(LONGEST_FOR_VLLM)}
            variables[THREADS_VARIABLE] = os.environ.get("OMP_NUM_THREADS", "")
        return variables

    def close(self) -> None:
        if self._embedded:
            self._embedded.stop()
            self._embedded = self._api = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def job_request(
    job_id: str, scenario: Scenario, bundle_uri: str, variables: dict[str, str], node_id: str, job: int = 0
) -> dict[str, Any]:
    # Ray runs an entry point through a shell, so nothing from the scenario is in it.
    ours, needs = shlex.quote(sys.executable), needs_by_job(scenario)[job]
    python = f'"$(command -v {ours} || command -v python3 || command -v python)"'
    request: dict[str, Any] = {
        "submission_id": job_id,
        "entrypoint": f"exec {python} {BOOTSTRAP} {ORDER_FILE}",
        "runtime_env": {"working_dir": bundle_uri, "env_vars": variables},
        "metadata": {"scenario": scenario.name},
        "entrypoint_num_cpus": 1,
        "entrypoint_num_gpus": needs.gpus,
        "entrypoint_label_selector": {NODE_LABEL: node_id},
    }
    if needs.gpus and needs.accelerator:
        types = ",".join(ACCELERATORS[name].ray_type for name in needs.accelerator)
        request["entrypoint_label_selector"][ACCELERATOR_LABEL] = f"in({types})"
    return request
