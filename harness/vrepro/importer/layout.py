"""Folds the commands of servers that work together into `servers`, `transfer` and `needs.nodes`.

Their addresses, ports, ranks and network cards are dropped, since a run chooses its own.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from vrepro.scenario.parts import BALANCED_OUTSIDE, LOCAL_SIZE, OWN_FLAGS, OWN_OPTIONS, OWN_VARIABLES
from vrepro.scenario.servers import CONNECTOR_CLASSES
from vrepro.syntax.flags import as_mapping, whole_number, world_size
from vrepro_backends.gpus import GPUS_IN_NODE

TRANSFER_FLAG = "kv-transfer-config"
ROLES = ("prefill", "decode")
_BACKEND_FLAGS = ("distributed-executor-backend", "data-parallel-backend")
_OF_A_MACHINE = re.compile(
    r"\w*(?:SOCKET_IFNAME|NET_DEVICES|IB_HCA|RDMA_DEVICES|VISIBLE_DEVICES|MASTER_(?:ADDR|PORT|IP))"
    r"|RAY_\w+|VLLM_RAY_\w+"
)
# A variant, such as NixlPullConnector, is another protocol.
_CONNECTORS = {name: key for key, name in CONNECTOR_CLASSES.items()}
_NOT_OPTIONS = (*OWN_OPTIONS, "kv_connector_extra_config", "kv_rank", "kv_parallel_size")


@dataclass
class Command:
    """A server as it was started, or the first node of one."""

    flags: dict[str, Any]
    env: dict[str, str]
    role: str | None = None
    nodes: int = 1
    """As far as its flags do not say."""
    replicas: int = 1

    def kept(self) -> tuple[dict[str, Any], dict[str, str], int]:
        """Its flags, variables and number of nodes, without what a run chooses."""
        flags = {name: value for name, value in self.flags.items() if not is_dropped(name, value)}
        if not self.role and TRANSFER_FLAG in self.flags:
            flags[TRANSFER_FLAG] = self.flags[TRANSFER_FLAG]
        nodes, whole = nodes_of(self.flags, self.nodes), whole_number(flags.get("data-parallel-size")) or 1
        if nodes == 1 or (whole_number(flags.get(LOCAL_SIZE)) or 0) * nodes != whole:
            flags.pop(LOCAL_SIZE, None)
        return flags, {name: value for name, value in self.env.items() if not is_dropped(name)}, nodes


@dataclass
class Layout:
    flags: dict[str, Any]
    env: dict[str, str]
    """What all servers have."""
    keys: dict[str, Any] = field(default_factory=dict)
    """`servers`, `transfer` and `needs`."""
    notes: list[str] = field(default_factory=list)


def is_dropped(name: str, value: Any = None) -> bool:
    """Of a flag or a variable."""
    is_ours = name in (*OWN_FLAGS, *OWN_VARIABLES, *BALANCED_OUTSIDE, "host", "port")
    return is_ours or bool(_OF_A_MACHINE.fullmatch(name)) or (name in _BACKEND_FLAGS and value == "ray")


def transfer_of(flags: dict[str, Any]) -> dict[str, Any] | None:
    """The settings of its connector, if that is one which vrepro can put behind a router."""
    written = flags.get(TRANSFER_FLAG)
    # A variable that stands for a number leaves text that is no JSON.
    config = as_mapping(written) or dict(re.findall(r'"(kv_connector|kv_role)"\s*:\s*"(\w+)"', str(written)))
    inner = as_mapping(config.get("kv_connector_extra_config")).get("connectors")
    configs = [config, *map(as_mapping, inner if isinstance(inner, list) else ())]
    return next((one for one in configs if str(one.get("kv_connector")) in _CONNECTORS), None)


def stated_role(flags: dict[str, Any]) -> str | None:
    return {"kv_producer": "prefill", "kv_consumer": "decode"}.get(
        str((transfer_of(flags) or {}).get("kv_role"))
    )


def is_follower(flags: dict[str, Any]) -> bool:
    """Whether it starts a later node of a server."""
    ranks = ("node-rank", "data-parallel-start-rank", "data-parallel-rank")
    return bool(flags.get("headless")) or any(whole_number(flags.get(name)) for name in ranks)


def nodes_of(flags: dict[str, Any], at_least: int = 1) -> int:
    """As the flags state it, or the fewest that the ranks fit on and spread evenly over."""
    local, whole = (whole_number(flags.get(name)) for name in (LOCAL_SIZE, "data-parallel-size"))
    stated = whole_number(flags.get("nnodes")) or ((whole or 1) // local if local else 0)
    ranks = world_size(flags)
    least = min(max(stated or math.ceil(ranks / GPUS_IN_NODE), at_least), ranks)
    return next((count for count in range(least, 8 * least + 1) if ranks % count == 0), 1)


def _common(mappings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {
        name: value for name, value in mappings[0].items() if all(one.get(name) == value for one in mappings)
    }


def _transfer(commands: Sequence[Command], notes: list[str]) -> dict[str, Any]:
    configs, each = [config for one in commands if (config := transfer_of(one.flags))], []
    for config in configs:
        given = config | as_mapping(config.get("kv_connector_extra_config"))
        kept = {name: value for name, value in given.items() if name not in _NOT_OPTIONS}
        kept = {name: value for name, value in kept.items() if "$" not in json.dumps(value)}
        each.append({name: value for name, value in kept.items() if name != "kv_role" or value == "kv_both"})
    # The decode server is the one that loads, so its options say more.
    options = {name: value for one in each for name, value in one.items()}
    if differing := [
        name for name in options if any(one.get(name, options[name]) != options[name] for one in each)
    ]:
        notes.append(f"the servers differ in {', '.join(differing)} of --{TRANSFER_FLAG}; the last counts")
    if any(
        transfer_of(one.flags) not in (None, as_mapping(one.flags.get(TRANSFER_FLAG))) for one in commands
    ):
        notes.append(f"of --{TRANSFER_FLAG}, only the connector between prefill and decode is kept")
    connector = _CONNECTORS[configs[0]["kv_connector"]] if configs else "nixl"
    return {"connector": connector} | ({"options": options} if options else {})


def _dropped(commands: Sequence[Command]) -> Iterator[str]:
    for command in commands:
        yield from (f"--{name}" for name, value in command.flags.items() if is_dropped(name, value))
        yield from filter(is_dropped, command.env)


def fold(commands: Sequence[Command]) -> Layout:
    """Takes one server without a role, or servers of both roles."""
    commands = sorted(commands, key=lambda one: one.role == "decode")
    own = [command.kept() for command in commands]
    layout = Layout(_common([flags for flags, _, _ in own]), _common([env for _, env, _ in own]))
    if dropped := [name for name in dict.fromkeys(_dropped(commands)) if name != f"--{TRANSFER_FLAG}"]:
        layout.notes.append(
            f"a run chooses its own addresses, ranks and backend, in place of: {', '.join(dropped)}"
        )
    if not commands[0].role:
        layout.keys["needs"] = {"nodes": own[0][2]}
        return layout
    servers, seen = layout.keys.setdefault("servers", {}), Counter[str | None]()
    for command, (flags, env, nodes) in zip(commands, own, strict=True):
        seen[command.role] += 1
        server = {
            "role": command.role,
            "replicas": command.replicas if command.replicas > 1 else None,
            "needs": {"nodes": nodes} if nodes > 1 else None,
            "flags": {name: value for name, value in flags.items() if name not in layout.flags},
            "env": {name: value for name, value in env.items() if name not in layout.env},
        }
        name = f"{command.role}{seen[command.role] if seen[command.role] > 1 else ''}"
        servers[name] = {key: value for key, value in server.items() if value}
    layout.keys["transfer"] = _transfer(commands, layout.notes)
    return layout


def _needs(stated: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    nodes = math.gcd(stated.get("nodes", 1), ranks := world_size(flags))
    others = {key: value for key, value in stated.items() if key not in ("gpus", "nodes")}
    return {"gpus": ranks // nodes} | ({"nodes": nodes} if nodes > 1 else {}) | others


def sized(scenario: dict[str, Any]) -> dict[str, Any]:
    """With the GPUs on each node that its flags ask for."""
    flags = scenario.get("flags", {})
    scenario = scenario | {"needs": _needs(scenario.get("needs", {}), flags)}
    for name, server in scenario.get("servers", {}).items():
        needs = _needs(server.get("needs", {}), flags | server.get("flags", {}))
        server = {"role": server["role"], "needs": needs} | server | {"needs": needs}
        scenario["servers"] = scenario["servers"] | {name: server}
        scenario["needs"].pop("gpus", None)
    return scenario


def on_a_cpu(scenario: dict[str, Any]) -> dict[str, Any]:
    """The keys of a profile that puts all its servers on one machine with no GPU."""

    def needs(holder: dict[str, Any]) -> dict[str, Any]:
        spans = {"nodes": None} if "nodes" in holder.get("needs", {}) else {}
        return {"needs": {"gpus": 0} | spans}

    profile = needs(scenario)
    if servers := scenario.get("servers"):
        profile["servers"] = {name: needs(server) for name, server in servers.items()}
    return profile
