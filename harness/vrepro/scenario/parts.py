"""Splits a scenario into parts, each one server on one node, and packs the parts into Ray jobs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vrepro.redaction import is_secret_name
from vrepro.scenario.schema import Needs, Scenario
from vrepro.scenario.secrets import PLACEHOLDER
from vrepro.scenario.servers import MOST_NODES, Role, ServerSpec
from vrepro.syntax.flags import long_name, whole_number, world_size
from vrepro_backends.gpus import GPUS_IN_NODE

ONLY_SERVER = "server"
LOCAL_SIZE = "data-parallel-size-local"
# Addresses, ports and ranks. vrepro sets these itself, since it chooses the nodes.
OWN_FLAGS = (
    *("kv-transfer-config", "nnodes", "node-rank", "master-addr", "master-port", "headless"),
    *(f"data-parallel-{name}" for name in ("address", "rpc-port", "start-rank", "rank")),
)
OWN_VARIABLES = (
    *("VLLM_HOST_IP", "VLLM_PORT", "GLOO_SOCKET_IFNAME", "VLLM_MOONCAKE_BOOTSTRAP_PORT"),
    *("VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"),
)
OWN_OPTIONS = (
    *("kv_connector", "engine_id", "kv_ip", "kv_port", "host_ip", "proxy_ip", "remote_hosts"),
    *(f"{name}_port" for name in ("proxy", "proxy_ping", "local_ping", "http", "handshake", "notify")),
    "remote_dp_size_local",
)
OWN_ROUTER_FLAGS = (
    *("host", "port", "prometheus-host", "prometheus-port", "prefill", "decode", "worker-urls"),
    *("vllm-pd-disaggregation", "vllm-discovery-address", "kv-connector", "service-discovery", "log-level"),
)
# With these, each node has an API server of its own.
BALANCED_OUTSIDE = tuple(f"data-parallel-{kind}-lb" for kind in ("hybrid", "external", "multi-port-external"))


@dataclass(frozen=True)
class Part:
    key: str
    """Under `servers`."""
    server: str
    """The key, with the replica's number if there are several."""
    role: Role | None
    scenario: Scenario
    """With this server's own needs, flags and variables at its top level."""
    node_rank: int
    job: int
    """Parts with one job are on one node. The first part of job 0 runs the router and the steps."""

    @property
    def is_head(self) -> bool:
        """Only the first part of a server answers requests."""
        return self.node_rank == 0


def has_parts(scenario: Scenario) -> bool:
    """False for one server on one node, which is also what a dry run makes of one server on several."""
    return bool(scenario.servers) or (scenario.needs.nodes > 1 and not scenario.dry)


def _is_one_node_each(scenario: Scenario) -> bool:
    """A server of one rank cannot span nodes, so there `needs.nodes` can only be the whole run's."""
    servers = scenario.servers.values()
    are_single = all(world_size(scenario.flags | one.flags) == 1 and not one.needs.nodes for one in servers)
    return are_single and scenario.needs.nodes == sum(one.replicas for one in servers)


def _alone(scenario: Scenario, server: ServerSpec) -> Scenario:
    given: dict[str, Any] = {"nodes": 1} if _is_one_node_each(scenario) else {}
    given |= {"gpus": 0, "nodes": 1} if scenario.dry else server.needs.model_dump(exclude_none=True)
    # A placeholder came from a stored scenario, and the node's own value stands.
    flags = {name: value for name, value in server.flags.items() if value != PLACEHOLDER}
    env = {name: value for name, value in server.env.items() if value != PLACEHOLDER}
    own = {"flags": scenario.flags | flags, "env": scenario.env | env}
    return scenario.model_copy(update=own | {"needs": scenario.needs.model_copy(update=given), "servers": {}})


def parts_of(scenario: Scenario) -> list[Part]:
    parts: list[Part] = []
    free_gpus: list[float] = []  # by job; below zero where a part has its node to itself
    for key, server in (scenario.servers or {ONLY_SERVER: ServerSpec()}).items():
        alone, replicas = _alone(scenario, server), 1 if scenario.dry else server.replicas
        gpus, shares = alone.needs.gpus, scenario.dry or not (server.needs.nodes or scenario.needs.nodes > 1)
        for replica in range(1, replicas + 1):
            for node_rank in range(alone.needs.nodes):
                job = next((at for at, free in enumerate(free_gpus) if shares and free >= gpus), None)
                if job is None:
                    job = len(free_gpus)
                    free_gpus.append(GPUS_IN_NODE if shares else -1)
                free_gpus[job] -= gpus
                name = f"{key}-{replica}" if replicas > 1 else key
                parts.append(Part(key, name, server.role, alone, node_rank, job))
    return parts


def widest(scenario: Scenario) -> Scenario:
    """The server with the most tensor-parallel ranks. All servers get the miniature that is made for it."""
    servers = (part.scenario for part in parts_of(scenario))
    return max(servers, key=lambda one: whole_number(one.flags.get("tensor-parallel-size")) or 1)


def _accelerators(parts: list[Part]) -> list[str] | None:
    """The GPU models that suit every part. Empty means any, and None that there is none."""
    named = [part.scenario.needs.accelerator for part in parts if part.scenario.needs.accelerator]
    return ([name for name in named[0] if all(name in one for one in named)] or None) if named else []


def needs_by_job(scenario: Scenario) -> list[Needs]:
    if not has_parts(scenario):
        return [scenario.needs.model_copy(update={"nodes": 1})]
    parts, gpus = parts_of(scenario), Counter[int]()
    for part in parts:
        gpus[part.job] += part.scenario.needs.gpus
    return [Needs(gpus=count, accelerator=_accelerators(parts) or []) for count in gpus.values()]


def total_needs(scenario: Scenario) -> Needs:
    """Of the whole run: how many nodes, and the most GPUs that it takes on one."""
    jobs = needs_by_job(scenario)
    return max(jobs, key=lambda needs: needs.gpus).model_copy(update={"nodes": len(jobs)})


def _role_problems(scenario: Scenario) -> Iterator[str]:
    roles = {server.role for server in scenario.servers.values()}
    if scenario.transfer and roles != {"prefill", "decode"}:
        yield "'transfer' needs 'servers' with both 'role: prefill' and 'role: decode', and a role on each"
    if roles - {None} and not scenario.transfer:
        yield "servers with roles need a connector; add 'transfer: {connector: nixl}', or moriio"
    if scenario.expect.transferred_share and not scenario.transfer:
        yield "'expect.transferred_share' needs 'servers' and 'transfer'; add them, or remove it"
    for name, step in scenario.named_steps.items():
        if step.to and step.to not in scenario.servers:
            known = ", ".join(scenario.servers) or "none"
            yield f"the step {name} goes to '{step.to}', which is no server; 'servers' has {known}"
        elif step.to and not step.action.needs_server:
            yield f"the step {name} talks to no server; remove its 'to'"


def _setting_problems(scenario: Scenario, part: Part) -> Iterator[str]:
    flags, where = part.scenario.flags, f"servers.{part.key}: " if scenario.servers else ""
    fix = "remove it; 'needs.nodes' and 'transfer' say what is wanted"
    # By itself, one server on several nodes may use any connector.
    own = [name for name in OWN_FLAGS if scenario.transfer or name != "kv-transfer-config"]
    for name in (*(f"--{name}" for name in own if name in flags), *part.scenario.env.keys() & OWN_VARIABLES):
        yield f"{where}vrepro chooses each address, port and rank, and so {name}; {fix}"
    if "port" in flags and not 0 < (whole_number(flags["port"]) or 0) < 65536:
        yield f"{where}'port' takes a number from 1 to 65535; leave it out to get a free one"
    if "ray" in (flags.get("distributed-executor-backend"), flags.get("data-parallel-backend")):
        yield f"{where}vLLM's Ray backend would wait for the GPUs that this run holds; use 'mp'"
    for name in (name for name in BALANCED_OUTSIDE if flags.get(name)):
        yield f"{where}vrepro starts one API server for each server; remove --{name}"
    nodes, ranks = part.scenario.needs.nodes, world_size(flags)
    if ranks % nodes:
        yield (
            f"{where}{ranks} ranks do not spread evenly over {nodes} nodes; change 'needs.nodes' or a "
            "parallel size. 'needs: {nodes: 1}' gives a server a node to itself"
        )
    local, whole = (whole_number(flags.get(name)) for name in (LOCAL_SIZE, "data-parallel-size"))
    if local is not None and local * nodes != (whole or 1):
        yield f"{where}--{LOCAL_SIZE} times {nodes} nodes is not --data-parallel-size; remove it"


def _port_clashes(parts: list[Part]) -> Iterator[str]:
    holders: dict[tuple[int, str], str] = {}
    for part in (part for part in parts if part.is_head and "port" in part.scenario.flags):
        port = str(part.scenario.flags["port"])
        if (other := holders.setdefault((part.job, port), part.server)) != part.server:
            yield f"{other} and {part.server} both ask for port {port}; leave 'port' out to get free ones"


def _transfer_problems(scenario: Scenario) -> Iterator[str]:
    if transfer := scenario.transfer:
        owned = [f"options.{name}" for name in transfer.options if name in OWN_OPTIONS]
        owned += [f"router.{name}" for name in transfer.router if long_name(name) in OWN_ROUTER_FLAGS]
        yield from (f"vrepro sets transfer.{key} itself; remove it" for key in owned)


def layout_problems(scenario: Scenario) -> Iterator[str]:
    """What is wrong with the scenario's servers and nodes, each with its fix."""
    yield from _role_problems(scenario)
    if not has_parts(scenario):
        return
    parts = parts_of(scenario)
    if not scenario.needs_server:
        yield "no step needs a server; remove 'servers' and 'needs.nodes', or add a step that sends traffic"
    if max(part.job for part in parts) >= MOST_NODES:
        yield f"the servers need over {MOST_NODES} nodes; lower 'replicas' or 'needs.nodes'"
    if len({part.server for part in parts}) < sum(part.is_head for part in parts):
        yield "a server has the name of another's replica; rename it"
    for name in filter(is_secret_name, scenario.servers):
        yield f"the server '{name}' is named as a secret is, and would be masked; rename it"
    if _accelerators(parts) is None:
        yield "the servers name different accelerators, and a run takes one kind; name one that suits all"
    if not scenario.dry:  # Each server is alone there, and in one process.
        for part in {part.key: part for part in parts}.values():
            yield from _setting_problems(scenario, part)
        yield from _port_clashes(parts)
    yield from _transfer_problems(scenario)
