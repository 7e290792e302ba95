"""What a sweep found: the document of `sweep --json`, kept beside its journal once it has finished."""

import contextlib
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from vrepro.errors import InputError
from vrepro.judge.gates import Flip
from vrepro.records import Failure, Record, Result, Verdict
from vrepro.store.folders import SEARCHES_FOLDER, read_document, read_result
from vrepro.store.migrations import with_sweep_fields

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
    metric: str | None = None
    failed: int = 0
    tries: int = 0
    links: list[str] = []
    is_excused: bool = False
    """It is listed, or is a profile that nobody named and that this machine could never run."""
    entry: dict[str, str] | None = None
    """What would list it in known-bugs.yaml."""
    first_seen: datetime | None = None
    """Of a standing failure or loss."""
    is_new: bool = False
    """Of what could not be tested: whether the last night could."""
    file: str | None = None
    """In a gate, the changed file that it is about."""
    line: int | None = None
    command: str | None = None
    """In a gate, what shows it again."""

    @property
    def key(self) -> str:
        """Equal from night to night."""
        return self.signature or self.metric or self.title


def remark_on(result: Result, what: Failure | str, **more: Any) -> Remark:
    about = result.model_dump(include={"scenario", "profile", "backend"})
    said = (
        {"title": what} if isinstance(what, str) else what.model_dump(include={"title", "signature", "kind"})
    )
    return Remark(**about, **said, **more, build=str(result.build), run=result.id)


class Change(Remark):
    change: Kind
    since: str | None = None
    """The run that it differs from."""
    since_build: str | None = None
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
    standing: list[Remark] = []
    """Failures and losses that are no news, and that nobody has listed or accepted."""
    notices: list[Remark] = []
    """Other backends or kernels were chosen, or something could not be compared with earlier nights."""
    known: list[Remark] = []
    """Listed failures and losses."""
    flaky: list[Remark] = []
    untestable: list[Remark] = []

    @property
    def is_whole(self) -> bool:
        return all(gap.is_excused for gap in self.untestable)

    @property
    def is_worse(self) -> bool:
        return bool(self.standing) or any(change.is_bad for change in self.changes)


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
    settings: list[str] = []
    """What `vrepro gate` set to reach a line, as for --set."""

    def is_subject_of(self, remark: Remark) -> bool:
        if remark.run:
            return remark.run in (*self.runs, *(self.against.runs if self.against else ()))
        return (remark.scenario, remark.backend, remark.build) == (self.scenario, self.backend, self.build)

    def remark(self, title: str, **more: Any) -> Remark:
        about = self.model_dump(include={"scenario", "profile", "backend", "build"})
        return Remark(**about, **more, title=title, run=self.runs[-1] if self.runs else None)


def tested(runs: Sequence[Result], **known: Any) -> Tested:
    """`known` holds the fields that stand even if nothing ran."""
    verdicts = {run.verdict for run in runs}
    worst = min(verdicts, key=("fail", "pass", "untestable").index, default=None)
    for last in runs[-1:]:
        known |= last.model_dump(include={"scenario", "profile", "backend"}) | {"build": str(last.build)}
        known["hardware"] = last.hardware.key if last.hardware.device else None
    return Tested(
        **known,
        runs=[run.id for run in runs],
        seconds=sum(run.seconds for run in runs),
        verdict="flaky" if {"pass", "fail"} <= verdicts else worst,
    )


class Sweep(Findings):
    format: int = SWEEP_FORMAT
    id: str
    purpose: Purpose = "night"
    started: datetime
    seconds: float
    outcome: Literal["worse", "no_worse", "untested"]
    """`worse`: a failure or loss is not listed. `untested`: none is, but something did not run."""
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
    unseen: list[str] = []
    """The user's listed bugs that did not show."""
    executed: dict[str, list[int]] = {}
    """In a gate, the changed lines that ran, by file."""
    not_executed: dict[str, list[int]] = {}
    only_dry: dict[str, list[int]] = {}
    """Those of `executed` that could change a value, and ran only where no value is computed."""
    why_no_runs: str | None = None
    """Set if a gate judged the diff without running anything."""

    def settle(self) -> None:
        self.outcome = "worse" if self.is_worse else "no_worse" if self.is_whole else "untested"

    @property
    def news(self) -> Findings:
        new_gaps = [gap for gap in self.untestable if gap.is_new]
        return Findings(changes=self.changes, notices=self.notices, untestable=new_gaps)


def read_sweep(path: Path) -> Sweep:
    def stored(run: str) -> Result:
        return read_result(path.parents[2] / run)

    return read_document(path, Sweep, "delete its folder", lambda old: with_sweep_fields(old, stored))


def finished_nights(store: Path) -> list[Sweep]:
    """Oldest first. A sweep that was abandoned never reported its failures."""
    nights = []
    for path in (store / SEARCHES_FOLDER).glob(f"sweep-*/{SWEEP_FILE}"):
        with contextlib.suppress(InputError):
            nights.append(read_sweep(path))
    return sorted(nights, key=lambda night: night.started)
