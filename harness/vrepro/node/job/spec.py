"""What the client hands to the node, and the evidence before anything has run."""

from typing import Literal

from vrepro.records import BuildRecord, Evidence, Record, StepRecord
from vrepro.redaction import redact
from vrepro.scenario import Scenario
from vrepro.scenario.secrets import masked

ORDER_FILE = "order.json"
"""The resolved scenario without its secrets. Its relative paths start at its own folder."""
SECRETS_VARIABLE = "VREPRO_SECRETS"
JOB_SPEC_FILE = "terms.json"
LEASE_VARIABLE = "VREPRO_LEASE"
"""The lease's key in Ray's store and its grace in seconds, with a space between. Unset means no lease."""
THREADS_VARIABLE = "VREPRO_OMP_NUM_THREADS"
"""The user's own OMP_NUM_THREADS, which Ray overwrites."""


class SearchHints(Record):
    """What a search tells one of its runs, so that it ends sooner. None of it bears on the verdict."""

    is_timed: bool = False
    """The search judges the run by a time, so nothing may slow it."""
    records_executed: bool = False
    records_lines: bool = False
    next_builds: list[str] = []
    """The specs that the search is likely to ask for next."""


class JobSpec(Record):
    """What a job is told besides its scenario."""

    task: Literal["run", "doctor", "download"] = "run"
    baselines: dict[str, dict[str, dict[str, bool]]] = {}
    """By hardware key and step: which questions a sweep's baseline had right."""
    hints: SearchHints = SearchHints()
    stands_in: bool = False
    """The scenario's top level names another model."""


def blank_evidence(scenario: Scenario) -> Evidence:
    return Evidence(
        build=BuildRecord(spec=redact(scenario.build or "default")),
        steps=[StepRecord(name=name, kind=step.kind) for name, step in scenario.named_steps.items()],
        model=scenario.model,
        flags=masked(scenario.flags),
    )
