"""Known bugs: failures that someone has reported already, and that need not turn a night red."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Self

from pydantic import ValidationError, model_validator

from vrepro.errors import InputError
from vrepro.paths import shipped_scenarios
from vrepro.scenario.problems import describe_problems
from vrepro.scenario.schema import Backend
from vrepro.search.sweep.summary import Remark
from vrepro.syntax.values import OneOrMore, Section, Word
from vrepro.syntax.yaml_text import Mapping, as_typed, parse_yaml
from vrepro.text import read_text

USUAL_FILE = Path("known-bugs.yaml")


class KnownBug(Section):
    signature: Word | None = None
    title: Word | None = None
    """Text that the failure's or regression's title holds."""
    scenario: Word = "*"
    backend: Backend | None = None
    links: Annotated[list[str], OneOrMore] = []
    about: str = ""

    @model_validator(mode="after")
    def _names_one_bug(self) -> Self:
        if not (self.signature or self.title):
            raise ValueError("give the bug's 'signature' or a part of its 'title'; `vrepro show` prints both")
        return self

    def matches(self, remark: Remark, other_signatures: Sequence[str] = ()) -> bool:
        return (
            self.signature in (None, remark.signature, *other_signatures)
            and " ".join((self.title or "").split()) in " ".join(remark.title.split())
            and fnmatchcase(remark.scenario, self.scenario)
            and self.backend in (None, remark.backend)
        )


class KnownBugs(Section):
    bugs: list[KnownBug] = []


def _read(path: Path) -> list[KnownBug]:
    document = parse_yaml(as_typed(read_text(path, 1)), str(path)) or Mapping()
    if not isinstance(document, Mapping):
        raise InputError(f"{path}:1: the list of known bugs goes under the key 'bugs:'")
    try:
        return KnownBugs.model_validate(
            {key: value for key, value in document.items() if value is not None}
        ).bugs
    except ValidationError as error:
        raise InputError("\n".join(describe_problems(error, document, KnownBugs))) from error


def load_known_bugs(paths: Sequence[Path] = ()) -> list[KnownBug]:
    """Those of the shipped scenarios, and the user's."""
    own = paths or ([USUAL_FILE] if USUAL_FILE.exists() else [])
    return [bug for path in (*own, shipped_scenarios() / "known" / "bugs.yaml") for bug in _read(path)]
