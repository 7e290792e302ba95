"""What the client hands to the node, and the evidence before anything has run."""

from vrepro.diagnose.secrets import redact
from vrepro.records import BuildRecord, Evidence, StepRecord
from vrepro.scenario import Scenario
from vrepro.scenario.secrets import masked

ORDER_FILE = "order.json"
"""The resolved scenario without its secrets. Its relative paths start at its own folder."""
SECRETS_VARIABLE = "VREPRO_SECRETS"
THREADS_VARIABLE = "VREPRO_OMP_NUM_THREADS"
"""The user's own OMP_NUM_THREADS, which Ray overwrites."""


def blank_evidence(scenario: Scenario) -> Evidence:
    return Evidence(
        build=BuildRecord(spec=redact(scenario.build or "default")),
        steps=[StepRecord(name=name, kind=step.kind) for name, step in scenario.named_steps.items()],
        model=scenario.model,
        flags=masked(scenario.flags),
    )
