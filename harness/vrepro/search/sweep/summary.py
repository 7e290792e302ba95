"""What a sweep found: the document of `sweep --json`, kept beside its journal once it has finished."""

import contextlib
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from vrepro.errors import InputError
from vrepro.judge.gates import Flip
from vrepro.records import Record, Result, Verdict
from vrepro.search.journal import SEARCHES_FOLDER
from vrepro.store.folders import read_document

SWEEP_FORMAT = 1
SWEEP_FILE = "sweep.json"

Kind = Literal["new_failure", "fixed", "regressed", "improved"]
Purpose = Literal["night", "trial", "gate"]
"""Only a night becomes history. A trial is a sweep with `--patch`, and a gate one with `--against`."""
NOT_COMPARED = "not_compared"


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
    """The failure's kind, or NOT_COMPARED."""
    failed: int = 0
    tries: int = 0
    links: list[str] = []


def remark_on(result: Result, title: str, **more: Any) -> Remark:
    about = {"scenario": result.scenario, "profile": result.profile, "backend": result.backend}
    return Remark.model_validate(
        about | more | {"build": str(result.build), "run": result.id, "title": title}
    )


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
    """Other backends or kernels were chosen, or something could not be compared with earlier nights."""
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
    asked: str | None = None
    """The build as it was asked for."""
    verdict: Verdict | Literal["flaky"] | None = None
    """Of all tries together. None if there was no try."""
    hardware: str | None = None
    dry: bool = False
    against: "Tested | None" = None
    """In a gate, the same on the other build."""

    def is_subject_of(self, remark: Remark) -> bool:
        if remark.run:
            return remark.run in (*self.runs, *(self.against.runs if self.against else ()))
        return (remark.scenario, remark.backend, remark.build) == (self.scenario, self.backend, self.build)


def verdict_of(results: Sequence[Result]) -> Verdict | Literal["flaky"] | None:
    verdicts = {result.verdict for result in results}
    if {"pass", "fail"} <= verdicts:
        return "flaky"
    return min(verdicts, key=("fail", "pass", "untestable").index, default=None)


class Sweep(Findings):
    format: int = SWEEP_FORMAT
    id: str
    purpose: Purpose = "night"
    started: datetime
    seconds: float
    outcome: Literal["worse", "no_worse", "untested"]
    """`untested`: nothing is worse, but what had to run did not."""
    builds: dict[str, str]
    """What each build that was asked for was taken to mean."""
    against: str | None = None
    cells: list[Tested]
    unfinished: list[Remark] | None = None
    """Set in a report of a sweep that has left no summary: the failures that it saw."""
    accepted: list[str] = []
    """Runs that became baselines."""
    hardware: list[str] = []
    marked_nodes: dict[str, str] = {}
    skipped: list[str] = []
    """Stored results that could not be read, and scenarios that were left out."""


def reported_runs(store: Path) -> set[str]:
    """The runs of finished nights. A sweep that was abandoned never reported its failures."""
    runs: set[str] = set()
    for path in (store / SEARCHES_FOLDER).glob(f"sweep-*/{SWEEP_FILE}"):
        with contextlib.suppress(InputError):
            runs.update(run for cell in read_document(path, Sweep, "delete it").cells for run in cell.runs)
    return runs
