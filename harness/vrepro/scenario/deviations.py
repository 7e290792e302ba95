"""How a resolved scenario differs from its file's top level, which is the run as it was reported."""

import json
from collections.abc import Iterator
from typing import Any

from vrepro.scenario.schema import Scenario
from vrepro.scenario.secrets import masked


def _shown(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)


def deviations(reported: Scenario, ran: Scenario) -> Iterator[str]:
    old, new = (
        {"The model": one.model, "The backend": one.backend, "The number of GPUs": one.needs.gpus}
        | {f"--{name}": value for name, value in masked(one.flags).items()}
        | masked(one.env)
        for one in (reported, ran)
    )
    for name in old | new:
        if old.get(name) != new.get(name):
            yield f"{name} is {_shown(new.get(name))}; the scenario's top level has {_shown(old.get(name))}."
    if reported.steps != ran.steps:
        yield "The steps differ from those of the scenario's top level."
    if reported.expect != ran.expect:
        yield "The expectations differ from those of the scenario's top level."
