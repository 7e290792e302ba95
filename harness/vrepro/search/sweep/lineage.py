"""Which earlier nights belong to the history of tonight's build."""

from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from vrepro.builds.spec import Checkout, Commit, parse_spec
from vrepro.errors import InputError, UntestableError
from vrepro.process.tools import git
from vrepro.records import BuildRecord
from vrepro.store.index import Entry
from vrepro.store.lines import line_of, without_serials


def by_night(entries: Sequence[Entry]) -> list[list[Entry]]:
    nights: dict[str | None, list[Entry]] = {}
    for entry in entries:
        nights.setdefault(entry.sweep, []).append(entry)
    return list(nights.values())


@cache
def _first_parents(repository: Path, commit: str) -> frozenset[str]:
    """A pull request's commits are ancestors of its merge, but are not among these.

    Empty if git cannot say.
    """
    try:
        if git(repository, "rev-parse", "--is-shallow-repository") == "true":
            return frozenset()
        return frozenset(
            git(repository, "rev-list", "--first-parent", "--max-count=20000", commit, "--").split()
        )
    except UntestableError:  # The commit is gone, as after a rebase.
        return frozenset()


class Lineage:
    def __init__(self, asked: str, build: BuildRecord, aiter: str | None, beside: Sequence[str]) -> None:
        """`beside` holds every build that tonight's sweep was asked for."""
        self._asked, self._build, self._aiter, self._beside = asked, build, aiter, beside
        self._line = line_of(asked, build)

    @cached_property
    def _repository(self) -> Path | None:
        """Set if git must say which nights are on our branch, and is able to."""
        try:
            spec = parse_spec(self._build.spec) if self._line.may_fork and self._build.commit else None
        except InputError:
            return None
        path = (
            spec.path if isinstance(spec, Checkout) else Path(spec.repo) if isinstance(spec, Commit) else None
        )
        return path if path and _first_parents(path, self._build.commit or "") else None

    def _own(self, entries: Sequence[Entry]) -> list[Entry]:
        line, aiter = self._line, without_serials(self._aiter or "")
        # The first release did not record which AITER was asked for.
        entries = [one for one in entries if not one.asked_aiter or without_serials(one.asked_aiter) == aiter]
        own = [one for one in entries if one.line == line]
        if line.is_release and not (own and line.follows_a_name):
            return [one for one in entries if one.line and line.is_kin_of(one.line)]
        if not ((repository := self._repository) and (commit := self._build.commit)):
            return own
        # A nightly may clone into a new folder each time.
        clones = (one for one in entries if one.line and one.line.may_fork and not one.modified)
        alike = own or [one for one in clones if one.line_additions == line.additions]
        before = [one for one in alike if one.commit in _first_parents(repository, commit)]
        return before or [one for one in own if commit in _first_parents(repository, one.commit or commit)]

    def _closest(self, night: Sequence[Entry]) -> list[Entry]:
        """The runs of one of that night's builds. In doubt, one that passed: less is then taken as known."""
        builds: dict[str | None, list[Entry]] = {}
        for entry in reversed(night):
            builds.setdefault(entry.asked_build, []).insert(0, entry)

        def distance(asked: str | None) -> tuple[bool, ...]:
            return asked != self._asked, asked in self._beside, any(one.signature for one in builds[asked])

        return builds[min(builds, key=distance)]

    def nights(self, entries: Sequence[Entry]) -> list[list[Entry]]:
        return list(map(self._closest, by_night(self._own(entries))))

    def baseline(self, accepted: Sequence[Entry], nights: Sequence[Sequence[Entry]]) -> Entry | None:
        """The last that was accepted of our own, or of the runs that a user made by hand."""
        own = self._own([*(night[0] for night in nights), *accepted])
        fitting = [one for one in accepted if not one.line or one in own]
        return max(fitting, key=lambda one: one.accepted or "", default=None)
