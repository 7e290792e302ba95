"""What a triage answers: the document of `triage --json`, also kept beside its journal."""

from datetime import datetime
from typing import Literal

from vrepro.records import Failure, Record, Verdict

TRIAGE_FORMAT = 1
TRIAGE_FILE = "triage.json"
COMMENT_FILE = "comment.md"

Outcome = Literal["reproduced", "other_failure", "not_reproduced", "untestable", "not_run"]
Stage = Literal["reproduce", "fix", "culprit", "shrink"]
Until = Literal["read", Stage]


class Reported(Record):
    """What the report says. None where it does not say."""

    link: str | None = None
    model: str | None = None
    version: str | None = None
    commit: str | None = None
    image: str | None = None
    gpu: str | None = None
    kind: str | None = None
    """Of its failure: one of `explain`'s kinds, `wrong_output` or `slowness`."""
    title: str | None = None


class TriageRun(Record):
    id: str
    stage: Stage
    build: str
    method: str
    """The kind of run, in words, such as `dry, with AITER's own Python`."""
    verdict: Verdict
    shows_it: bool
    """Whether it failed as reported."""
    title: str | None = None
    seconds: float
    is_our_setup: bool = False
    """It failed for a set-up that the reporter cannot have had, which says nothing of vLLM."""


class Understood(Record):
    name: str
    """A flag or a variable."""
    value: str
    source: str


class WorkaroundRun(Record):
    change: str
    """How the set-up that the report says works differs from the failing one."""
    outcome: Literal["pass", "fails_as_reported", "fail", "untestable", "not_run"]
    run: str | None = None


class Triage(Record):
    format: int = TRIAGE_FORMAT
    name: str
    """The scenario's."""
    started: datetime
    outcome: Outcome
    summary: str = ""
    """The outcome in one sentence."""
    reported: Reported
    run: str | None = None
    """The id of the run that decided the outcome. The next four fields are that run's."""
    build: str | None = None
    """With `--until read`, the build to try first."""
    profile: str | None = None
    hardware: str | None = None
    failure: Failure | None = None
    newest_release: str | None = None
    newest_fails: bool | None = None
    """None where the newest release was not run, or could not get as far as the failure."""
    introduced_in: str | None = None
    fixed_in: str | None = None
    """Each is a version or a full hash."""
    findings: list[str] = []
    """Sentences: what the searches found, or what the runs ruled out."""
    next_step: str | None = None
    command: str | None = None
    """Runs the saved scenario again or, if nothing failed, on real hardware."""
    scenario: str | None = None
    """The path of the saved scenario."""
    scenario_text: str = ""
    posted_scenario: str = ""
    """The same for another machine: with the model's config in it, and no folder of this one."""
    posted_command: str = ""
    understood: list[Understood] = []
    workarounds: list[WorkaroundRun] = []
    unfinished: list[Stage] = []
    """What the time did not suffice for. The same command goes on."""
    notes: list[str] = []
    """What was left out of the report, or guessed."""
    deviations: list[str] = []
    """The deciding run's."""
    runs: list[TriageRun] = []
    bisects: list[str] = []
    """The folders, beside this one, of the bisects that it started."""
    markdown: str = ""
    """A comment, ready to post."""
