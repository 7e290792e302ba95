"""How a resolved scenario differs from its file's top level, which is the run as it was reported."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vrepro.scenario.files import miniature_folder
from vrepro.scenario.parts import total_needs
from vrepro.scenario.schema import Scenario
from vrepro.scenario.secrets import masked
from vrepro_backends.miniature.config import (
    DRAFT_KEYS,
    EXPERT_KEYS,
    Config,
    architecture,
    first_of,
    quantization_of,
    towers,
)


def _shown(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)


def config_at(name: str | None) -> Config | None:
    """A model's config, if it is a shipped miniature's or lies on this machine."""
    path = miniature_folder(name) or Path(name or "/")
    try:
        config = json.loads((path if path.suffix == ".json" else path / "config.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return config if isinstance(config, dict) else None


def _architectures(miniature: str, config: Config, model: str, real: Config | None) -> Iterator[str]:
    ours = architecture(config)
    family = re.split(r"[^a-z]", str(config.get("model_type")))[0]
    has = f"{miniature} has the architecture {ours}"
    if real and architecture(real) != ours:
        yield f"{has}, another architecture than the model's {architecture(real)}, which mini/auto keeps."
    elif not real and family not in model.lower():
        yield f"{has}. By its name {model} has another architecture; mini/auto keeps the model's own."
    elif not real:
        yield f"{has}. That of {model} was not read, and may be another; --hf-config shows it."


def shipped_miniature_lacks(miniature: str | None, model: str | None, hf_config: str | None) -> Iterator[str]:
    """What a shipped miniature leaves out of the model that it stands for."""
    if not (miniature and model and miniature != model and miniature_folder(miniature)):
        return
    config, real = config_at(miniature) or {}, config_at(hf_config or model)
    yield from _architectures(miniature, config, model, real)
    features = {
        "quantization": quantization_of,
        "MTP layer": lambda one: first_of(one, *DRAFT_KEYS),
        "experts": lambda one: first_of(one, *EXPERT_KEYS),
        "sliding window": lambda one: first_of(one, "sliding_window"),
        "vision tower": towers,
    }
    lacking = [f"no {name}" for name, has in features.items() if not has(config) and (not real or has(real))]
    layers, heads = (first_of(config, key) for key in ("num_hidden_layers", "num_attention_heads"))
    sizes = f"{layers} layers of {heads} heads"
    yield f"{miniature} has weights and a tokenizer of its own, and {', '.join([sizes, *lacking])}."


def _layout(scenario: Scenario) -> Iterator[tuple[str, Any]]:
    yield "The number of nodes", total_needs(scenario).nodes
    yield "The transfer", scenario.transfer and masked(scenario.transfer.model_dump(exclude_defaults=True))
    for key, server in scenario.servers.items():
        yield f"The number of {key} servers", server.replicas
        yield from ((f"--{name} of {key}", value) for name, value in masked(server.flags).items())
        yield from ((f"{name} of {key}", value) for name, value in masked(server.env).items())


def deviations(reported: Scenario, ran: Scenario) -> Iterator[str]:
    old, new = (
        {"The model": one.model, "The backend": one.backend, "The number of GPUs": one.needs.gpus}
        | {f"--{name}": value for name, value in masked(one.flags).items()}
        | masked(one.env)
        | dict(_layout(one))
        for one in (reported, ran)
    )
    for name in old | new:
        if old.get(name) != new.get(name):
            yield f"{name} is {_shown(new.get(name))}; the scenario's top level has {_shown(old.get(name))}."
    yield from shipped_miniature_lacks(ran.model, reported.model, ran.hf_config)
    if reported.steps != ran.steps:
        yield "The steps differ from those of the scenario's top level."
    if reported.expect != ran.expect:
        yield "The expectations differ from those of the scenario's top level."
    if dropped := [name for name, bound in reported.expect if bound and not getattr(ran.expect, name)]:
        yield f"These expectations of the scenario's top level were not judged: {', '.join(dropped)}."
