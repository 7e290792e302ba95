"""What a sweep found: the document of `sweep --json`, kept beside its journal once it has finished."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from vrepro.judge.gates import Flip
from vrepro.records import Record
from vrepro.search.journal import SEARCHES_FOLDER

SWEEP_FORMAT = 1
SWEEP_FILE = "sweep.json"

Kind = Literal["new_failure", "fixed", "regressed", "improved"]


class Remark(Record):
    """Something about one scenario on one backend and build."""

    scenario: str
    profile: str
    backend: str
    build: str
    run: str | None = None
    title: str
    signature: str | None = None
    kind: str | None = None
    """The failure's kind."""
    failed: int = 0
    tries: int = 0
    links: list[str] = []


class Change(Remark):
    change: Kind
    since: str | None = None
    """The run that it differs from."""
    since_build: str | None = None
    metric: str | None = None
    before: float | None = None
    after: float | None = None
    flipped: list[Flip] = []
    culprit: str | None = None
    """The first build that shows the change, on the way from `since_build`."""
    bisect: str | None = None
    """The name of the search's folder."""
    bisect_note: str | None = None

    @property
    def is_bad(self) -> bool:
        return self.change in ("new_failure", "regressed")


class Findings(Record):
    changes: list[Change] = []
    notices: list[Remark] = []
    """Other backends or kernels were chosen."""
    known: list[Remark] = []
    flaky: list[Remark] = []
    untestable: list[Remark] = []


class Tested(Record):
    scenario: str
    profile: str
    backend: str
    build: str
    runs: list[str]
    seconds: float


class Sweep(Findings):
    format: int = SWEEP_FORMAT
    id: str
    started: datetime
    seconds: float
    outcome: Literal["worse", "no_worse", "untested"]
    builds: dict[str, str]
    """What each build that was asked for was taken to mean."""
    cells: list[Tested]
    accepted: list[str] = []
    """Runs that became baselines."""
    hardware: list[str] = []
    marked_nodes: dict[str, str] = {}
    skipped: list[str] = []
    """Stored results that could not be read, and scenarios that were left out."""


def finished_sweeps(store: Path) -> dict[str, Path]:
    return {
        path.parent.name: path for path in sorted((store / SEARCHES_FOLDER).glob(f"sweep-*/{SWEEP_FILE}"))
    }
