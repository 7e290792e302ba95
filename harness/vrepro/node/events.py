"""Reads what `vrepro_backends.events` wrote from inside vLLM."""

import json
from pathlib import Path

from vrepro.records import Evidence, Failure
from vrepro.scenario.secrets import masked


def apply_events(path: Path, evidence: Evidence) -> None:
    untestable = None
    late: dict[str, str] | None = None
    for event in map(json.loads, path.read_bytes().splitlines() if path.exists() else []):
        match event:
            case {"event": "op", "op": op, "implementation": implementation}:
                evidence.ops[op] = sorted({*evidence.ops.get(op, []), implementation})
            case {"event": "unchecked", "what": what} if what not in evidence.hardware.unchecked:
                evidence.hardware.unchecked.append(what)
            case {"event": "environment", "variables": variables}:
                evidence.env |= masked(variables)
            case {"event": "compiles_watched"}:
                late = late or {}
            case {"event": "compiled_late", "kernel": kernel, "during": during}:
                late = {kernel: during} | (late or {})
            case {"event": "untestable", "reason": reason}:
                untestable = untestable or reason
    if late is not None:
        # The log may have told of the same kernels, but without their modules.
        for name, during in evidence.metrics.late_kernels.items():
            if not any(known.endswith(f".{name}") for known in late):
                late[name] = during
        evidence.metrics.late_kernels, evidence.metrics.late_compiles = dict(sorted(late.items())), len(late)
    if untestable:  # whatever happened after our own scaffolding gave way says nothing of the build
        evidence.failure = Failure.untestable(untestable, evidence.failure.step if evidence.failure else None)
