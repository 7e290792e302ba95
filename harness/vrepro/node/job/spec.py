"""What the client hands to the node, and the evidence before anything has run."""

from collections.abc import Mapping
from typing import Literal

from vrepro.errors import UntestableError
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
OPEN_LABEL = "vrepro/listen-beyond-loopback"
"""With this Ray label set to `true`, a node's owner lets servers listen on its network."""
OPEN_VARIABLE = "VREPRO_LISTEN_BEYOND_LOOPBACK"
"""The same for the embedded Ray, whose owner is the user."""
INTERFACE_LABEL = "vrepro/interface"


class SearchHints(Record):
    """What a search tells one of its runs, so that it ends sooner. None of it bears on the verdict."""

    is_timed: bool = False
    """The search judges the run by a time, so nothing may slow it."""
    records_executed: bool = False
    records_lines: bool = False
    next_builds: list[str] = []
    """The specs that the search is likely to ask for next."""


class TeamNode(Record):
    name: str
    address: str = ""
    """By which Ray knows it."""
    interface: str | None = None
    """The network card that its owner chose, in place of the one with that address."""
    is_open: bool = False
    """Servers may listen beyond loopback."""


class Team(Record):
    """The jobs of a run that has parts, one on each node."""

    nodes: list[TeamNode]
    job: int = 0
    """Which of them this is."""
    keys: list[str] = []
    """Where in Ray's store each job keeps its state."""
    patience: float = 60
    """How long another job may be silent."""


def require_one_build(by_node: Mapping[str, tuple[str | None, str]]) -> None:
    """Takes the id and the name of each node's build."""
    if len({build_id for build_id, _ in by_node.values()}) > 1:
        found = "; ".join(f"{node} has {name} (id {key})" for node, (key, name) in by_node.items())
        raise UntestableError(
            "the build differs between the nodes; make it the same on each, or name a release, a commit or "
            f"an image's digest\n{found}"
        )


class JobSpec(Record):
    """What a job is told besides its scenario."""

    task: Literal["run", "doctor", "download"] = "run"
    baselines: dict[str, dict[str, dict[str, bool]]] = {}
    """By hardware key and step: which questions a sweep's baseline had right."""
    hints: SearchHints = SearchHints()
    stands_in: bool = False
    """The scenario's top level names another model."""
    team: Team | None = None


def blank_evidence(scenario: Scenario) -> Evidence:
    return Evidence(
        build=BuildRecord(spec=redact(scenario.build or "default")),
        steps=[StepRecord(name=name, kind=step.kind) for name, step in scenario.named_steps.items()],
        model=scenario.model,
        flags=masked(scenario.flags),
    )
