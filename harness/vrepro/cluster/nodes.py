"""A cluster's live nodes, and what is in use on them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vrepro.gpus import ACCELERATORS, Gpus
from vrepro.node.job.spec import INTERFACE_LABEL, OPEN_LABEL
from vrepro.scenario.schema import Needs

ACCELERATOR_LABEL = "ray.io/accelerator-type"
NODE_LABEL = "ray.io/node-id"
_JOB_ACTOR = "_ray_internal_job_actor_"


@dataclass(frozen=True)
class Use:
    gpus: float = 0
    cpus: float = 0


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    """Unlike the id, it lasts when the node's Ray is started again."""
    gpus: Gpus
    cpus: float = 1
    used_by: dict[str, Use] = field(default_factory=dict)
    """By job id; other actors go by their own."""
    memory: float = 0
    """In bytes."""
    address: str = ""
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        """Whether its owner lets servers listen beyond loopback, which a run on several nodes must."""
        return self.labels.get(OPEN_LABEL) == "true"

    @property
    def interface(self) -> str | None:
        return self.labels.get(INTERFACE_LABEL)

    def fits(self, needs: Needs) -> bool:
        """As one of the nodes that are needed."""
        return self.cpus >= 1 and has_gpus_for(self.gpus, needs) and (needs.nodes == 1 or self.is_open)

    @property
    def free(self) -> Use:
        uses = self.used_by.values()
        return Use(self.gpus.count - sum(use.gpus for use in uses), self.cpus - sum(use.cpus for use in uses))


def has_gpus_for(gpus: Gpus, needs: Needs) -> bool:
    return not needs.gpus or (
        gpus.count >= needs.gpus and (not needs.accelerator or gpus.name in needs.accelerator)
    )


def in_words(needs: Needs) -> str:
    each = f"{needs.gpus}×{' or '.join(needs.accelerator) or 'GPU'}" if needs.gpus else "a CPU"
    return each if needs.nodes == 1 else f"{needs.nodes} nodes with {each} each"


def read_nodes(nodes: list[dict[str, Any]], actors: list[dict[str, Any]]) -> list[Node]:
    """From the records of Ray's state API."""
    models = {accelerator.ray_type: name for name, accelerator in ACCELERATORS.items()}
    names = Counter(node["node_name"] for node in nodes)
    found = {}
    for node in nodes:
        ray_type, total = (node.get("labels") or {}).get(ACCELERATOR_LABEL, ""), node["resources_total"]
        name = node["node_name"]
        name = f"{name}-{node['node_id'][:6]}" if names[name] > 1 else name
        gpus = Gpus(int(total.get("GPU", 0)), name=models.get(ray_type, ray_type))
        found[node["node_id"]] = Node(
            node["node_id"],
            name,
            gpus,
            total.get("CPU", 0),
            memory=total.get("memory", 0),
            address=node.get("node_ip", ""),
            labels=node.get("labels") or {},
        )
    for actor in actors:
        if (held := actor.get("required_resources")) and actor["node_id"] in found:
            owner = actor["name"].removeprefix(_JOB_ACTOR) or actor["actor_id"]
            found[actor["node_id"]].used_by[owner] = Use(held.get("GPU", 0), held.get("CPU", 0))
    return sorted(found.values(), key=lambda node: node.name)
