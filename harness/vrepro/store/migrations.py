"""Fills in the fields that results from earlier releases lack."""

import re

from vrepro.errors import Origin
from vrepro.records import Phase, Result
from vrepro.scenario import dump_yaml
from vrepro.scenario.load import FULL

# How the first release began its titles. These texts are frozen: today's messages may differ freely.
_OLD_TITLES = {
    ("the job was stopped", "interrupted", "stopped before another node"): Origin.CANCELLED,
    ("the node is unfit", "only node "): Origin.NODE,
    ("the Ray job ended", "the job was silent", "the lease ended"): Origin.CLUSTER,
    ("cannot reach Ray", "Ray at "): Origin.CLUSTER,
}


def with_profile(scenario: str, profile: str) -> str:
    """The first release left the profile out of a stored scenario."""
    is_named = profile == FULL or re.search("(?m)^profile:", scenario)
    return scenario if is_named else scenario + dump_yaml({"profile": profile})


def with_typed_failure(result: Result) -> Result:
    if not (failure := result.failure) or "origin" in failure.model_fields_set:
        return result
    has_run = any(step.name == failure.step and step.seconds is not None for step in result.steps)
    phases = {phase.value: phase for phase in Phase if not has_run}
    failure.phase = phases.get(failure.step, Phase.STEP) if failure.step else None
    if result.verdict == "untestable":
        origins = (origin for starts, origin in _OLD_TITLES.items() if failure.title.startswith(starts))
        failure.origin = next(origins, Origin.CLUSTER if failure.phase is Phase.CLUSTER else Origin.BUILD)
    return result
