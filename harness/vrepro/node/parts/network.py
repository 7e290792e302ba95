"""The address, network card and ports that a part listens on."""

import contextlib
import random
import socket

import psutil

from vrepro.errors import UnfitNodeError, UntestableError
from vrepro.node.job.spec import INTERFACE_LABEL, Team
from vrepro.scenario.parts import Part
from vrepro.scenario.wiring import LOOPBACK

# Below the ports that the kernel hands out, and those of Ray's workers, which could take one meanwhile.
_PORTS = range(20_000, 29_000)
_TRIES = 200
_SECONDS_TO_CONNECT = 5


def own_address(team: Team) -> tuple[str, str]:
    """With the name of its network card. A run on one node keeps to loopback."""
    if len(team.nodes) == 1:
        return LOOPBACK, "lo"
    node = team.nodes[team.job]
    for name, addresses in psutil.net_if_addrs().items():
        for one in (one for one in addresses if one.family == socket.AF_INET):
            if name == node.interface if node.interface else one.address == node.address:
                return one.address, name
    lacks = f"network card {node.interface}" if node.interface else f"card with Ray's address {node.address}"
    raise UnfitNodeError(f"{node.name} has no {lacks}; name one with IPv4 in its Ray label {INTERFACE_LABEL}")


def _hold(address: str, port: int, held: contextlib.ExitStack) -> None:
    one = held.enter_context(socket.socket())
    one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as servers do, past closed connections
    one.bind((address, port))
    one.listen()


def hold_ports(address: str, count: int, held: contextlib.ExitStack) -> int:
    """The first of `count` ports in a row. No other run can choose them until `held` is closed."""
    for _ in range(_TRIES):
        first = random.SystemRandom().choice(_PORTS)
        with contextlib.suppress(OSError), contextlib.ExitStack() as block:
            for port in range(first, first + count):
                _hold(address, port, block)
            held.enter_context(block.pop_all())
            return first
    raise UnfitNodeError(f"it has no {count} free ports in a row from {_PORTS.start} to {_PORTS.stop}")


def require_free_port(part: Part, address: str, node: str) -> None:
    """Of a server whose scenario names its port."""
    if part.is_head and (port := part.scenario.flags.get("port")):
        try:
            with contextlib.ExitStack() as held:
                _hold(address, int(port), held)
        except OSError as error:
            raise UntestableError(
                f"{part.server} cannot have port {port} on {node} ({error.strerror}); "
                "leave 'port' out to get a free one"
            ) from None


def open_probe(address: str, held: contextlib.ExitStack) -> int:
    probe = held.enter_context(socket.create_server((address, 0), backlog=1024))
    return probe.getsockname()[1]


def why_unreachable(address: str, port: int) -> str | None:
    try:
        socket.create_connection((address, port), _SECONDS_TO_CONNECT).close()
    except OSError as error:
        return f"no connection to {address}:{port} ({error.strerror or error})"
    return None
