"""Finds the commands of a paste that start one set-up together, and gives each its role."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from vrepro.importer.layout import (
    ROLES,
    TRANSFER_FLAG,
    Command,
    Layout,
    fold,
    is_dropped,
    is_follower,
    nodes_of,
    stated_role,
    transfer_of,
)
from vrepro.importer.programs import Reading

_STARTS_A_ROUTER = re.compile(r"(?:vllm[-_]router|launch_router|proxy\w{0,30}\.py) +(?:--|\\)")
_ROUTED_PORTS = re.compile(r"--(prefill|decode)(?:[ =]+\S*:(\d+)|e?r?-ports?[ =]+([\d ]+))")
_POLICY = re.compile(
    r"--((?:prefill-|decode-)?policy)[ =]+(random|round_robin|cache_aware|power_of_two|consistent_hash)"
)
_NAMES_A_ROLE = re.compile(r"(?i)(prefill)|(decod)")
_LINES_ABOVE = 6

Settings = Callable[[Reading], tuple[dict[str, Any], dict[str, str]]]


def router_lines(lines: Sequence[str]) -> set[int]:
    """The numbers of those that start a router. Its flags are not vLLM's."""
    numbers: set[int] = set()
    for number, line in enumerate(lines, 1):
        is_continued = number - 1 in numbers and lines[number - 2].rstrip().endswith("\\")
        if is_continued or _STARTS_A_ROUTER.search(line[:2000]):
            numbers.add(number)
    return numbers


def _role_by_port(reading: Reading, routers: str) -> str | None:
    ports = [(role, f"{one} {several}".split()) for role, one, several in _ROUTED_PORTS.findall(routers)]
    roles = {role for role, listed in ports if str(reading.flags.get("port", 8000)) in listed}
    return roles.pop() if len(roles) == 1 else None


def _role_by_words(reading: Reading, lines: Sequence[str]) -> str | None:
    """From the nearest heading or comment above that names one role alone."""
    for line in reversed(lines[max(reading.launch.line - 1 - _LINES_ABOVE, 0) : reading.launch.line - 1]):
        found = {ROLES[not prefill] for prefill, _ in _NAMES_A_ROLE.findall(line[:200])}
        if len(found) == 1 and not re.search(r"--\w|^\s*export |\w=", line):
            return found.pop()
    return None


def _where(reading: Reading) -> list[Any]:
    """Two commands that are equal in this are not both running."""
    variables = reading.launch.environment
    places = [
        value for name, value in reading.flags.items() if is_dropped(name, value) and name != TRANSFER_FLAG
    ]
    return [*places, *(variables[name].text for name in variables if is_dropped(name))]


def _with_roles(heads: list[Reading], lines: Sequence[str], routers: str) -> list[tuple[str, Reading]]:
    roles = [stated_role(one.flags) or _role_by_port(one, routers) for one in heads]
    guessed = [role or _role_by_words(one, lines) for role, one in zip(roles, heads, strict=True)]
    roles = guessed if set(guessed) == set(ROLES) or len(heads) == 1 else roles
    found: list[tuple[str, Reading]] = []
    for role, head in zip(roles, heads, strict=True):
        taken = {*filter(None, roles), *(one for one, _ in found)}
        role = role or next((one for one in ROLES if one not in taken), "decode")
        if not any(role == other_role and _where(head) == _where(other) for other_role, other in found):
            found.append((role, head))
    return found


def _forget_what_is_dropped(reading: Reading, *, is_split: bool) -> None:
    """An address that the paste leaves to a variable is no gap."""
    for name in [
        name for name in reading.unknown if is_dropped(name) and (is_split or name != TRANSFER_FLAG)
    ]:
        del reading.unknown[name]
    variables = reading.launch.environment
    kept = {name: word._replace(unknown=()) if is_dropped(name) else word for name, word in variables.items()}
    reading.launch.environment = kept


def partners(server: Reading, failing: list[Reading]) -> list[Reading]:
    """The commands that work with `server`, itself included. Empty if it is a whole server by itself."""
    is_split = bool(transfer_of(server.flags))
    if not (server.starts_engine and (is_split or nodes_of(server.flags) > 1 or is_follower(server.flags))):
        return []
    found = [
        one
        for one in failing
        if one.starts_engine
        and bool(transfer_of(one.flags)) == is_split
        and (is_split or nodes_of(one.flags) > 1 or is_follower(one.flags))
    ]
    found = found if any(one is server for one in found) else [server]
    for one in found:
        _forget_what_is_dropped(one, is_split=is_split)
    return found


def layout_of(readings: list[Reading], lines: Sequence[str], settings: Settings) -> Layout:
    """`settings` gives a command's flags and variables, without its secrets."""
    heads = [one for one in readings if not is_follower(one.flags)] or readings[:1]
    if not transfer_of(heads[0].flags):
        followers = {repr(_where(one)) for one in readings if is_follower(one.flags)}
        return fold([Command(*settings(heads[0]), nodes=1 + len(followers))])
    routers, commands = (
        " ".join(lines[number - 1][:2000] for number in sorted(router_lines(lines))[:200]),
        list[Command](),
    )
    for role, head in (running := _with_roles(heads, lines, routers)):
        command = Command(*settings(head), role)
        if same := [one for one in commands if one.role == role and one.kept() == command.kept()]:
            same[0].replicas += 1
        else:
            commands.append(command)
    lacking = [role for role in ROLES if role not in {one.role for one in commands}]
    layout = fold([*commands, *(Command(commands[0].flags, commands[0].env, role) for role in lacking)])
    layout.notes += [
        f"the paste starts no {role} server, so that one gets the same settings" for role in lacking
    ]
    layout.notes += [
        f"line {one.launch.line}: left out, since an earlier server has its role and its port"
        for one in heads
        if all(one.flags != other.flags for _, other in running)
    ]
    if policies := dict(_POLICY.findall(routers)):
        layout.keys["transfer"]["router"] = policies
    return layout
