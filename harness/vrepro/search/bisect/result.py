"""What a bisect answers: the document of `bisect --json`, also kept beside its journal."""

import os
import re
from typing import Literal, Self

from vrepro.records import Record, Verdict
from vrepro.search.bisect.build_range import Find, Revision
from vrepro.search.bisect.chooser import BisectVerdict, Outcome

ANSWER_FORMAT = 1
ANSWER_FILE = "bisect.json"

Confirmation = Literal["confirmed", "refuted", "untestable", "does_not_revert", "not_run"]


def _as_text(name: str) -> str:
    """Git keeps bytes, and JSON holds only valid text."""
    return os.fsencode(name).decode(errors="backslashreplace")


class CommitRecord(Record):
    hash: str
    subject: str
    pull_request: int | None
    files: list[str]

    @classmethod
    def of(cls, change: Revision) -> Self:
        number = re.search(r"(?:^Merge pull request |\()#(\d+)(?: from |\)$)", change.subject)
        return cls(
            hash=change.name,
            subject=_as_text(change.subject),
            pull_request=int(number[1]) if number else None,
            files=list(map(_as_text, change.files)),
        )


class RunRecord(Record):
    id: str
    stage: str
    """`dry`, `search`, `parent`, `dropped`, `revert` or `aiter`."""
    build: str
    """A version or a full hash. The stage `aiter` has AITER's commit, and `revert` the reverted one."""
    verdict: Verdict
    sign: BisectVerdict
    """What it counted as."""
    title: str | None = None
    signature: str | None = None
    value: float | None = None
    """Of the metric searched for."""
    seconds: float
    reused: bool = False
    backend: str | None = None


class RangeResult(Record):
    """The end of a search over one project's history."""

    outcome: Outcome
    culprit: str | None = None
    """A full hash or a version; with `find: fix`, the fix."""
    candidates: list[str] = []
    """Oldest first."""
    confidence: float = 0.0
    reason: str
    find: Find
    good: str
    bad: str
    commits: list[CommitRecord] = []
    """The first candidates, when they are commits."""
    notes: list[str] = []


class BisectResult(RangeResult):
    format: int = ANSWER_FORMAT
    scenario: str
    profile: str
    backend: str
    """The backend that the answer holds for."""
    other_backends: dict[str, RangeResult] = {}
    """What the search came to under the other backend, if it went on from `bundled` to `upstream`."""
    symptom: str | None = None
    signature: str | None = None
    threshold: float | None = None
    confirmation: Confirmation | None = None
    aiter: RangeResult | None = None
    """The search among AITER's commits, when the culprit moves the pin."""
    runs: list[RunRecord] = []
    cancelled: int = 0
    hardware: list[str] = []
    marked_nodes: dict[str, str] = {}
    journal: str
