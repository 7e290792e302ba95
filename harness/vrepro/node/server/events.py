"""Reads what `vrepro_backends.events` wrote from inside vLLM."""

import itertools
import json
from collections import Counter
from pathlib import Path
from typing import Any

from vrepro.diagnose import Cause, make_cause
from vrepro.digests import canonical_json, digest
from vrepro.errors import EmulationError
from vrepro.records import Evidence, Failure
from vrepro.scenario.secrets import masked

Event = dict[str, Any]
KERNEL_KINDS = {
    "aiter": "AITER functions",
    "aiter_native": "native functions of AITER",
    "compiled_op": "compiled ops of vLLM",
    "torch": "torch ops on large tensors",
    "triton": "Triton kernels",
}


def read_events(path: Path) -> list[Event]:
    # A running server may be half-way through the last line.
    return list(map(json.loads, path.read_bytes().split(b"\n")[:-1])) if path.exists() else []


def _memory_faults(events: list[Event]) -> list[Event]:
    """The faults before the first emulation error. Later ones say nothing about the build."""
    trusted = itertools.takewhile(lambda event: event["event"] != "untestable", events)
    return [event for event in trusted if event["event"] == "memory_fault"]


def memory_fault(events: list[Event]) -> Cause | None:
    """The first that the memory check found."""
    if not (faults := _memory_faults(events)):
        return None
    first = faults[0]
    ranks = [fault["rank"] for fault in faults if fault["title"] == first["title"]]
    return make_cause(
        "gpu_memory_fault", first["title"], excerpt=first["excerpt"], ranks=ranks, files=first["files"]
    )


def apply_events(path: Path, evidence: Evidence) -> None:
    untestable = None
    late: dict[str, str] | None = None
    forced: dict[str, str] = {}
    events, metrics = read_events(path), evidence.metrics
    for event in events:
        match event:
            case {"event": "op", "op": op, "implementation": implementation}:
                evidence.ops[op] = sorted({*evidence.ops.get(op, []), implementation})
            case {"event": "replaced", "part": part}:
                evidence.replaced = sorted({*evidence.replaced, part})
            case {"event": "kernel", "job": job, "name": name}:
                evidence.kernels[job] = sorted({*evidence.kernels.get(job, []), name})
            case {"event": "weights", "size": size}:
                metrics.weights_gib = max(metrics.weights_gib or 0, round(size / 2**30, 2))
            case {"event": "tensors_loaded", "count": count}:
                metrics.tensors_loaded = (metrics.tensors_loaded or 0) + count
            case {"event": "fusions", "matches": matches}:
                metrics.fusions = dict(sorted(matches.items()))
            case {"event": "patched", "name": name, "reason": reason}:
                evidence.patched[name] = reason
            case {"event": "patch_missed", "name": name, "reason": reason}:
                evidence.patches_missed[name] = reason
            case {"event": "deviation", "what": what} if what not in evidence.deviations:
                evidence.deviations.append(what)
            case {"event": "skipped", "kind": kind, "name": name}:
                evidence.skipped[kind] = sorted({*evidence.skipped.get(kind, []), name})
            case {"event": "unchecked", "what": what} if what not in evidence.hardware.unchecked:
                evidence.hardware.unchecked.append(what)
            case {"event": "environment", "variables": variables}:
                evidence.env |= masked(variables)
                forced |= masked(variables)
            case {"event": "memory_checked"}:
                metrics.memory_faults = metrics.memory_faults or 0
            case {"event": "compiles_watched"}:
                late = late or {}
            case {"event": "compiled_late", "kernel": kernel, "during": during}:
                late = {kernel: during} | (late or {})
            case {"event": "untestable", "reason": reason}:
                untestable = untestable or reason
    if forced:
        settings = ", ".join(f"{name}={value}" for name, value in sorted(forced.items()))
        evidence.deviations.append(f"The described GPU set {settings}.")
    if choices := {name: value for name, value in forced.items() if name.startswith("VLLM_")}:
        evidence.fixtures = digest([evidence.fixtures or "", canonical_json(choices)])
    evidence.deviations += [
        f"These {KERNEL_KINDS[kind]} were skipped: {', '.join(names)}."
        for kind, names in evidence.skipped.items()
    ]
    if late is not None:
        # The log may have told of the same kernels, but without their modules.
        for name, during in metrics.late_kernels.items():
            if not any(known.endswith(f".{name}") for known in late):
                late[name] = during
        metrics.late_kernels, metrics.late_compiles = dict(sorted(late.items())), len(late)
    at = evidence.failure.at if evidence.failure else None
    if fault := memory_fault(events):
        by_rank = Counter(str(event["rank"]) for event in _memory_faults(events))
        metrics.memory_faults, metrics.memory_faults_by_rank = by_rank.total(), dict(sorted(by_rank.items()))
        evidence.failure = Failure.of(fault, at)
    elif untestable:
        evidence.failure = Failure.untestable(EmulationError(untestable), at)


def bundled_note(evidence: Evidence) -> str:
    """What a run under the bundled backend does not vouch for."""
    has_run = any(name.startswith("bundled/") for names in evidence.ops.values() for name in names)
    if not evidence.replaced and not has_run:
        return "Nothing of the bundled backend ran, so this run tested only the build's own code."
    return (
        f"The bundled backend replaced these parts of the build, which only --backend upstream tests: "
        f"{', '.join(evidence.replaced) or 'none'}." + ("" if has_run else " None of its own ops ran.")
    )
