"""A profile for a CPU keeps the reporter's GPU and version, though not the image that held it."""

from typing import Any

from vrepro.importer.machine import Machine
from vrepro.importer.miniature import with_mini_profile


def with_miniature(scenario: dict[str, Any], machine: Machine, name: str) -> dict[str, Any]:
    scenario = with_mini_profile(scenario, name)
    mini = scenario["profiles"]["mini"] | {"describe": machine.described}
    if str(scenario.get("build")).startswith("image:"):
        mini["build"] = machine.build
    return scenario | {"profiles": {"mini": mini}}
