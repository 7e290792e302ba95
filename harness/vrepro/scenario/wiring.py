"""The flags and variables that tie a run's parts to each other and to the router, given where they listen."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from vrepro.scenario.miniature import fitted
from vrepro.scenario.parts import LOCAL_SIZE, Part
from vrepro.scenario.schema import Scenario
from vrepro.scenario.servers import CONNECTOR_CLASSES, Transfer
from vrepro.steps import Step
from vrepro.syntax.flags import long_name, to_arguments, whole_number, world_size
from vrepro_backends.gpus import GPUS_VARIABLE
from vrepro_backends.reference.protocol import SERVER_VARIABLE

LOOPBACK = "127.0.0.1"
ROUTER_PACKAGE = "vllm-router==0.1.17"
ROUTER_MODULE = "vllm_router.launch_router"
_A_DAY, _MOST_REQUESTS = 86400, 32768
# Other options belong to the connector's extra config.
_CONFIG_FIELDS = (
    *("kv_role", "kv_load_failure_policy", "kv_buffer_device", "kv_buffer_size"),
    *("enable_permute_local_kv", "enable_kv_checksum"),
)


class Port(IntEnum):
    """Offsets into a part's block of ports. Two ranges follow, with a port for each rank."""

    HTTP = 0
    MASTER = 1
    RPC = 2
    ROUTER = 3
    ROUTER_METRICS = 4
    DISCOVERY = 5
    RANGES = 6


def ports_needed(part: Part) -> int:
    return Port.RANGES + 2 * world_size(part.scenario.flags)


@dataclass(frozen=True)
class Place:
    """Where a part listens."""

    address: str
    first_port: int


def _ranks(part: Part) -> int:
    return world_size(fitted(part.scenario)[0].flags)


def can_trace(parts: Sequence[Part]) -> bool:
    """The comparison with a reference follows the layers only if it finds every rank of every step."""
    return len({(part.job, _ranks(part)) for part in parts}) == 1


def http_port(part: Part, place: Place) -> int:
    return int(part.scenario.flags.get("port", place.first_port + Port.HTTP))


def variables(part: Part, place: Place, interface: str) -> dict[str, str]:
    """A scenario's own variables go over these."""
    env = {"VLLM_HOST_IP": place.address, "GLOO_SOCKET_IFNAME": interface}
    if (nodes := part.scenario.needs.nodes) > 1:
        env["NCCL_SOCKET_IFNAME"] = interface
    if part.scenario.describe:
        env[SERVER_VARIABLE] = part.server.replace(".", "_")
        if nodes > 1:  # vLLM finds a rank's node by dividing by the number of GPUs that a node has.
            env[GPUS_VARIABLE] = str(max(_ranks(part) // nodes, 1))
    connector, ranges = part.scenario.transfer and part.scenario.transfer.connector, Port.RANGES
    if connector == "nixl":
        env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = place.address
        env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(place.first_port + ranges)
        if place.address == LOOPBACK or part.scenario.describe:  # Else UCX listens on every network card.
            env["UCX_NET_DEVICES"] = interface
    elif connector == "mooncake":
        env["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = str(place.first_port + ranges)
    return env


def transfer_config(transfer: Transfer, role: str | None, extra: dict[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in transfer.options.items() if name in _CONFIG_FIELDS}
    extra = extra | {name: value for name, value in transfer.options.items() if name not in fields}
    return {
        "kv_connector": CONNECTOR_CLASSES[transfer.connector],
        "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
        **fields,
        "kv_connector_extra_config": extra,
    }


def _local_replicas(part: Part) -> int:
    """How many of its server's data-parallel ranks a node has."""
    size = whole_number(part.scenario.flags.get("data-parallel-size")) or 1
    return max(size // part.scenario.needs.nodes, 1)


@dataclass(frozen=True)
class Wiring:
    scenario: Scenario
    parts: Sequence[Part]
    places: Sequence[Place]
    """One for each part."""

    def _place(self, server: str, node_rank: int = 0) -> Place:
        pairs = zip(self.parts, self.places, strict=True)
        return next(place for part, place in pairs if (part.server, part.node_rank) == (server, node_rank))

    @property
    def heads(self) -> list[Part]:
        return [part for part in self.parts if part.is_head]

    def host(self, part: Part) -> str:
        """A server's API leaves loopback only for a router on another node."""
        return LOOPBACK if not self.scenario.servers else self._place(part.server, part.node_rank).address

    def port(self, part: Part) -> int:
        return http_port(part, self._place(part.server))

    def url(self, part: Part) -> str:
        return f"http://{self.host(part)}:{self.port(part)}"

    @property
    def router_url(self) -> str:
        return f"http://{LOOPBACK}:{self.places[0].first_port + Port.ROUTER}"

    @property
    def reference_urls(self) -> str:
        """Where a comparison with a reference sends its prompts, and where it counts their transfers."""
        return f"{self.router_url} {next(self.url(head) for head in self.heads if head.role == 'decode')}"

    def target(self, step: Step) -> Part | None:
        """The server that a step talks to, or None for the router."""
        # The router garbles a prompt's logprobs, and an older MoRI-IO decode server waits for their transfer.
        if not (step.to or step.logprobs or not self.scenario.servers):
            return None
        return next(
            head for head in self.heads if (head.key == step.to if step.to else head.role != "decode")
        )

    def flags(self, part: Part, flags: dict[str, Any]) -> dict[str, Any]:
        """`flags` are the part's own, as they stand once its build and model are known."""
        flags = flags | self._spanning(part, flags)
        if part.is_head:
            flags["port"] = self.port(part)
        else:
            flags = {name: value for name, value in flags.items() if name not in ("api-server-count", "port")}
        if transfer := self.scenario.transfer:
            # A prompt's blocks must outlast a first compile on the decode server.
            extra = {"nixl": {"kv_lease_duration": 3600}, "moriio": self._moriio(part)}
            flags["kv-transfer-config"] = transfer_config(
                transfer, part.role, extra.get(transfer.connector, {})
            )
        return flags

    def _spanning(self, part: Part, flags: dict[str, Any]) -> dict[str, Any]:
        head, nodes = self._place(part.server), part.scenario.needs.nodes
        wired: dict[str, Any] = {} if part.is_head else {"headless": True}
        if (whole_number(flags.get("data-parallel-size")) or 1) > 1:
            wired["data-parallel-rpc-port"] = head.first_port + Port.RPC
        if nodes == 1:
            return wired
        if local := whole_number(flags.get(LOCAL_SIZE)):
            wired["data-parallel-address"] = head.address
            return wired if part.is_head else wired | {"data-parallel-start-rank": part.node_rank * local}
        wired |= {"nnodes": nodes, "node-rank": part.node_rank, "master-addr": head.address}
        return wired | {"master-port": head.first_port + Port.MASTER}

    def _moriio(self, part: Part) -> dict[str, Any]:
        # Peers expect the same ports on each of a server's nodes.
        ranges, lead = self._place(part.server).first_port + Port.RANGES, self.places[0]
        extra: dict[str, Any] = {
            "proxy_ip": lead.address,
            "proxy_ping_port": lead.first_port + Port.DISCOVERY,
            "http_port": self.port(part),
            "handshake_port": ranges,
            "notify_port": ranges + world_size(part.scenario.flags),
        }
        peers = [peer for peer in self.parts if peer.role != part.role]
        if len({peer.server for peer in peers}) == 1 and len(peers) > 1:
            extra["remote_hosts"] = [self._place(peer.server, peer.node_rank).address for peer in peers]
            extra["remote_dp_size_local"] = _local_replicas(peers[0])
        return extra

    def router_arguments(self) -> list[str]:
        lead, transfer = self.places[0], self.scenario.transfer
        flags: dict[str, Any] = {
            "host": LOOPBACK,
            "port": lead.first_port + Port.ROUTER,
            "prometheus-host": LOOPBACK,
            "prometheus-port": lead.first_port + Port.ROUTER_METRICS,
            "policy": "round_robin",
            "max-concurrent-requests": _MOST_REQUESTS,
            # A retry would hide a failed request, and the watchdog judges a server's health and speed.
            "disable-retries": True,
            "disable-circuit-breaker": True,
            "health-check-interval-secs": _A_DAY,
            "request-timeout-secs": _A_DAY,
            "worker-startup-timeout-secs": _A_DAY,
            "worker-startup-check-interval": 1,
        }
        if not transfer:
            return to_arguments(flags | {"worker-urls": list(map(self.url, self.heads))})
        flags |= {"vllm-pd-disaggregation": True, "kv-connector": transfer.connector}
        servers: list[str] = []
        if transfer.connector == "moriio":  # Its servers register themselves.
            flags["vllm-discovery-address"] = f"{lead.address}:{lead.first_port + Port.DISCOVERY}"
            flags["intra-node-data-parallel-size"] = min(map(_local_replicas, self.heads))
        for head in self.heads if transfer.connector != "moriio" else ():
            servers += [f"--{head.role}", self.url(head)]
            if (transfer.connector, head.role) == ("mooncake", "prefill"):
                servers.append(str(self._place(head.server).first_port + Port.RANGES))
        flags |= {long_name(name): value for name, value in transfer.router.items()}
        return [*to_arguments({name: value for name, value in flags.items() if value is not False}), *servers]
