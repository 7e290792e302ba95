"""Choose the server of a paste, and the clients that belong to it."""

import json
import re
from typing import Any

from vrepro.errors import InputError
from vrepro.importer.choices import Choices
from vrepro.importer.clauses import Clause, Role
from vrepro.importer.layout import is_follower, nodes_of, transfer_of
from vrepro.importer.programs import Reading


def is_split(flags: dict[str, Any]) -> bool:
    """Whether the server only prefills, or only decodes."""
    transfer = json.dumps(flags.get("kv-transfer-config"))
    return bool(re.search(r"kv_producer|kv_consumer|(?:Nixl|MoRIIO|P2pNccl|Mooncake)Connector", transfer))


def spans_nodes(flags: dict[str, Any]) -> bool:
    return is_follower(flags) or nodes_of(flags) > 1


def role_of(reading: Reading, clauses: list[Clause]) -> Role:
    there = [one for one in clauses if one.line == reading.launch.line]
    return next((one.role for one in there if one.is_code or "vllm" in one.text), Role.FAILING)


def the_server(found: list[Reading], clauses: list[Clause], choices: Choices) -> Reading:
    engines = [one for one in found if one.starts_engine]
    servers: list[Reading] = []
    for one in engines or [one for one in found if one.model] or found[:1]:
        servers += [] if any(_settings(one) == _settings(other) for other in servers) else [one]
    if choices.pick and choices.pick > len(servers):
        raise InputError(f"--pick {choices.pick}: the paste starts only {len(servers)}; count from 1")
    failing = [one for one in servers if role_of(one, clauses) is not Role.WORKING] or servers
    failing.sort(key=lambda one: role_of(one, clauses) is Role.ASIDE)
    chosen = servers[choices.pick - 1] if choices.pick else failing[0]
    work_together = all(is_split(one.flags) or spans_nodes(one.flags) for one in failing)
    if failing[1:] and not (choices.pick or choices.guesses or work_together):
        first, other = failing[:2]
        ours, theirs = _settings(first), _settings(other)
        differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        lines = first.launch.line, other.launch.line
        where = f"line {lines[0]} starts" if lines[0] == lines[1] else "lines {} and {} start".format(*lines)
        models = f" ({first.model} and {other.model})" if "model" in differing else ""
        raise InputError(
            f"the paste has more than one server command: {where} two different servers, which differ in "
            f"{', '.join(differing[:8])}{models}. Choose one with --pick N, from 1 to {len(servers)}"
        )
    is_folded = transfer_of(chosen.flags) or spans_nodes(chosen.flags)
    if servers[1:] and not (
        is_folded and work_together and len(failing) == len(servers) and not choices.pick
    ):
        number = servers.index(chosen) + 1
        chosen.notes.append(f"this is server {number} of {len(servers)}; --pick N takes another")
    if not engines and chosen.model:
        chosen.notes.append("this is only a client: the paste does not say how its server was started")
    return chosen


def its_own(found: list[Reading], server: Reading, notes: list[str]) -> list[Reading]:
    """The server and its clients, or else the pytest commands that share its variables."""
    kept = []
    for one in found:
        if one.launch.program != "pytest":
            kept += [one] if not one.starts_engine or _settings(one) == _settings(server) else []
        elif server.model or one.launch.environment != server.launch.environment:
            notes.append(f"line {one.launch.line}: a pytest command is left out; import it by itself")
        else:
            kept.append(one)
    return kept


def _settings(reading: Reading) -> dict[str, Any]:
    if not reading.starts_engine:
        return {"model": reading.model}
    return (
        {"model": reading.model, "image": reading.launch.image}
        | {f"--{name}": value for name, value in reading.flags.items() if name not in ("host", "port")}
        | {name: value.text for name, value in reading.launch.environment.items()}
    )
