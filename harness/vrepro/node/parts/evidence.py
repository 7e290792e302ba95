"""Joins the evidence of a run's parts, and chooses the first cause among their failures."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vrepro.diagnose.model import Tier
from vrepro.diagnose.signature import narrowed
from vrepro.digests import digest
from vrepro.errors import Origin
from vrepro.records import Evidence, Failure, Metrics, ServerRecord
from vrepro.scenario.parts import Part
from vrepro.scenario.schema import Scenario
from vrepro.scenario.secrets import masked

# Around the tiers of a log's findings. Where vrepro, a node or the network fell short, no failure counts.
_NOT_THE_BUILDS = {Origin.CANCELLED: -4, Origin.NODE: -3, Origin.CLUSTER: -2, Origin.EMULATION: -1}
_UNTESTABLE = -1
OF_A_STEP = max(Tier) + 1
"""What a client saw, such as the router's 500, stands only if no server explains it."""


def _summed(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    total = Counter[str]()
    for one in counts:
        total.update(one)
    return dict(total)


_HOW_TO_JOIN: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(("kv_cache_gib", "kv_cache_tokens", "graphs_captured", "tensors_loaded"), min),
    **dict.fromkeys(("weights_gib", "boot_seconds"), max),
    **dict.fromkeys(("memory_faults", "late_compiles"), sum),
    **dict.fromkeys(("memory_faults_by_rank", "fusions"), _summed),
    **dict.fromkeys(("late_kernels", "work", "graphs_by_mode"), lambda all_: dict(ChainMap(*all_))),
}


def precedence(failure: Failure, tier: int, order: int) -> list[int]:
    """`order` breaks a tie. It counts the parts that had failed before, since the nodes' clocks differ."""
    if failure.origin in _NOT_THE_BUILDS:
        return [_NOT_THE_BUILDS[failure.origin], order]
    is_untestable = failure.kind == "environment" and tier < OF_A_STEP
    return [_UNTESTABLE if is_untestable else tier, order]


def located(failure: Failure, part: Part, node: str) -> Failure:
    """It names its server and node. Its signature holds only the role, which is the same from run to run."""
    failure = failure.model_copy(update={"server": part.server, "node": node})
    update = {"title": failure.title + failure.place}
    if part.role and failure.kind != "environment":
        update["signature"] = narrowed(failure.signature, part.role)
        update["broad_signature"] = failure.broad_signature or failure.signature
    return failure.model_copy(update=update)


def as_part(evidence: Evidence, whole: Scenario, part: Part, node: str, log: str) -> Evidence:
    """What is the part's own moves to a record of it, and its choices of kernels get its server's name."""
    own = ("metrics", "flags", "command", "env", "backends", "ops", "kernels")
    record = ServerRecord(
        name=part.server,
        role=part.role,
        node=node,
        node_rank=part.node_rank,
        log=log,
        gpu_ids=evidence.hardware.gpu_ids,
        failure=evidence.failure if evidence.failure and evidence.failure.server else None,
        **{name: getattr(evidence, name) for name in own},
    )
    update: dict[str, Any] = {"servers": [record]}
    metrics = update["metrics"] = evidence.metrics.model_copy()
    if part.role:  # The run's work in a phase is that of the server with this role.
        metrics.work = {phase: step for phase, step in metrics.work.items() if phase == part.role}
    if part.role == "prefill" or not part.is_head:  # The one is often eager, and the other logs no capture.
        metrics.graphs_captured, metrics.graphs_by_mode = None, {}
    if whole.servers:
        update["flags"] = masked(whole.with_rules(evidence.by_version).flags)
        for name in ("backends", "kernels"):
            update[name] = {f"{part.key} {key}": value for key, value in getattr(evidence, name).items()}
    return evidence.model_copy(update=update)


def _union(groups: Iterable[dict[Any, list[str]]]) -> dict[Any, list[str]]:
    found: dict[Any, list[str]] = {}
    for group in groups:
        found |= {key: sorted({*found.get(key, []), *names}) for key, names in group.items()}
    return found


def _metrics(parts: Sequence[Evidence]) -> Metrics:
    """A field with no rule is the first part's."""
    update = {}
    for name, join in _HOW_TO_JOIN.items():
        if values := [value for part in parts if (value := getattr(part.metrics, name)) is not None]:
            update[name] = join(values)
    return parts[0].metrics.model_copy(update=update)


def joined(parts: Sequence[Evidence]) -> Evidence:
    """The first is that of the part that ran the steps. Each may itself be joined from several."""
    whole = parts[0].model_copy(deep=True)
    failed = [part for part in parts if part.failure]
    first = min(failed, key=lambda part: part.failure.precedence if part.failure else [], default=whole)
    whole.failure, whole.other_failures = first.failure, first.other_failures
    for step in whole.steps:
        if whole.failure and whole.failure.is_in_step(step.name):
            step.verdict = "untestable" if whole.failure.kind == "environment" else "fail"
    whole.metrics = _metrics(parts)
    whole.servers = [server for part in parts for server in part.servers]
    hardware = whole.hardware
    hardware.gpus = sum(part.hardware.gpus for part in parts)
    hardware.gpu_ids = [name for part in parts for name in part.hardware.gpu_ids]
    hardware.unchecked = list(dict.fromkeys(note for part in parts for note in part.hardware.unchecked))
    if devices := sorted({part.hardware.device for part in parts if part.hardware.device}):
        hardware.device = "+".join(devices)
    for name in ("deviations", "replaced"):
        setattr(whole, name, list(dict.fromkeys(one for part in parts for one in getattr(part, name))))
    for name in ("ops", "kernels", "skipped"):
        setattr(whole, name, _union(getattr(part, name) for part in parts))
    for name in ("backends", "patched", "patches_missed", "ignored"):
        setattr(whole, name, {key: one for part in parts for key, one in getattr(part, name).items()})
    if fixtures := sorted({part.fixtures for part in parts if part.fixtures}):
        whole.fixtures = digest(fixtures) if fixtures[1:] else fixtures[0]
    return whole
