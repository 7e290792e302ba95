"""The keys `servers` and `transfer`: several servers behind a router."""

from typing import Annotated, Literal

from pydantic import Field

from vrepro.gpus import ACCELERATORS
from vrepro.syntax.values import OneOrMore, Options, Section, Text, VariableName, one_of

Role = Literal["prefill", "decode"]
Connector = Literal["nixl", "moriio", "mooncake"]
CONNECTOR_CLASSES: dict[Connector, str] = {
    "nixl": "NixlConnector",
    "moriio": "MoRIIOConnector",
    "mooncake": "MooncakeConnector",
}
MOST_NODES = 64


class ServerNeeds(Section):
    """What is left out comes from the top level."""

    gpus: int | None = Field(default=None, ge=0, le=1024)
    """On each of its nodes."""
    nodes: int | None = Field(default=None, ge=1, le=MOST_NODES)
    """It gets this many nodes to itself. Without it, servers share a node as far as its GPUs go."""
    accelerator: Annotated[list[Annotated[str, one_of(*ACCELERATORS)]], OneOrMore] | None = None


class ServerSpec(Section):
    """Laid over the top level's `needs`, `flags` and `env`."""

    role: Role | None = None
    """Without roles, the router spreads whole requests over the servers."""
    replicas: int = Field(default=1, ge=1, le=MOST_NODES)
    needs: ServerNeeds = ServerNeeds()
    flags: Options = {}
    env: dict[VariableName, Text] = {}


class Transfer(Section):
    """How a prompt's KV cache gets from a prefill server to a decode server."""

    connector: Connector
    options: Options = {}
    """For `--kv-transfer-config`: its own fields, such as `kv_load_failure_policy`, and its extra config."""
    router: Options = {}
    """More flags for `vllm-router`, such as `policy`."""
