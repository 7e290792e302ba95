"""Known bugs: what a person has written down, and what alone need not turn a sweep red."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Annotated, Self

from pydantic import ValidationError, model_validator

from vrepro.errors import InputError
from vrepro.judge.failures import failures_of
from vrepro.nights.summary import Remark, Sweep, Tested, remark_on
from vrepro.paths import shipped_scenarios
from vrepro.records import Failure, Result
from vrepro.redaction import redact
from vrepro.scenario.problems import describe_problems
from vrepro.scenario.schema import Backend
from vrepro.syntax.values import OneOrMore, Section, Word
from vrepro.syntax.yaml_text import Mapping, as_typed, parse_yaml
from vrepro.text import read_text

USUAL_FILE = Path("known-bugs.yaml")


class KnownBug(Section):
    signature: Word | None = None
    title: Word | None = None
    """A part of the title of a failure, a loss or an untestable run."""
    scenario: Word = "*"
    backend: Backend | None = None
    profile: Word | None = None
    step: Word | None = None
    links: Annotated[list[str], OneOrMore] = []
    about: str = ""

    @model_validator(mode="after")
    def _names_one_bug(self) -> Self:
        if not (self.signature or self.title):
            raise ValueError("give the bug's 'signature' or a part of its 'title'; `vrepro show` prints both")
        return self

    def is_about(self, subject: Remark | Tested) -> bool:
        is_in_setting = self.backend in (None, subject.backend) and self.profile in (None, subject.profile)
        return is_in_setting and fnmatchcase(subject.scenario, self.scenario)

    def matches(self, remark: Remark, failure: Failure | None) -> bool:
        return (
            self.is_about(remark)
            and self.signature in (None, *(failure.signatures if failure else ()))
            and self.step in (None, failure and failure.step)
            and " ".join((self.title or "").split()) in " ".join(remark.title.split())
        )


class _File(Section):
    bugs: list[KnownBug] = []


class KnownBugs:
    def __init__(self, own: Sequence[KnownBug] = (), shipped: Sequence[KnownBug] = ()) -> None:
        self._own, self._all = own, [*own, *shipped]
        self._seen: list[KnownBug] = []

    def excuses(self, remark: Remark, failure: Failure | None = None) -> bool:
        """Whether the remark is listed. Also sets its links, or else the entry that would list it."""
        self._seen += (bugs := [bug for bug in self._all if bug.matches(remark, failure)])
        remark.is_excused, remark.links = bool(bugs), [redact(link) for bug in bugs for link in bug.links]
        if failure and not bugs:
            entry = {
                "signature": failure.signature,
                "scenario": escape(remark.scenario),
                "backend": remark.backend,
            }
            remark.entry = entry | ({"step": failure.step} if failure.step else {}) | {"about": failure.title}
        return bool(bugs)

    def allows_as_baseline(self, result: Result) -> bool:
        """A baseline is only for metrics, so a run may be one if all its failures are listed."""
        listed = (self.excuses(remark_on(result, failure), failure) for failure in failures_of(result))
        return result.verdict != "untestable" and all(listed)

    def unseen(self, sweep: Sweep) -> list[str]:
        """The user's entries that excused nothing, although their scenario ran with no other failure."""
        red = [*sweep.standing, *(change for change in sweep.changes if change.is_bad), *sweep.untestable]
        clear = [cell for cell in sweep.cells if not any(map(cell.is_subject_of, red))]
        bugs = (bug for bug in self._own if bug not in self._seen and any(map(bug.is_about, clear)))
        return [redact(", ".join(filter(None, [bug.signature, bug.title, bug.about]))) for bug in bugs]


def _read(path: Path) -> list[KnownBug]:
    document = parse_yaml(as_typed(read_text(path, 1)), str(path)) or Mapping()
    if not isinstance(document, Mapping):
        raise InputError(f"{path}:1: the list of known bugs goes under the key 'bugs:'")
    try:
        return _File.model_validate({key: value for key, value in document.items() if value is not None}).bugs
    except ValidationError as error:
        raise InputError("\n".join(describe_problems(error, document, _File))) from error


def load_known_bugs(paths: Sequence[Path] = ()) -> KnownBugs:
    """Those of the shipped scenarios, and the user's."""
    own = paths or ([USUAL_FILE] if USUAL_FILE.exists() else [])
    shipped = _read(shipped_scenarios() / "known" / "bugs.yaml")
    return KnownBugs([bug for path in own for bug in _read(path)], shipped)
