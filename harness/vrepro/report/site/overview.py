"""Arranges the nights for the site: a column for each build of each night, and a row for each setting."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from vrepro.builds.spec import Commit, Image, parse_spec
from vrepro.errors import InputError
from vrepro.nights.summary import Sweep, Tested
from vrepro.report.sweep import build_of
from vrepro.search.bisect.build_range import short
from vrepro.store.index import Entry

MARKS = {"pass": "✓", "fail": "✗", "regressed": "↓", "flaky": "~", "untestable": "?"}


class Setting(NamedTuple):
    """What one row, and one set of plots, is about."""

    scenario: str
    profile: str
    backend: str
    hardware: str
    dry: bool = False


@dataclass(frozen=True)
class Square:
    """All tries of one scenario on one build in one night."""

    status: str
    """A key of MARKS."""
    tries: list[Entry]
    """Those that are still stored, the most telling first."""
    build: str
    when: str
    """The day, and the time if it is needed."""
    fallen: frozenset[str] = frozenset()
    """The metrics that regressed that night. It is empty for a loss that is no news."""
    is_of_a_night: bool = True

    def status_in(self, metric: str) -> str:
        """A plot marks a regression only where it is that plot's."""
        is_elsewhere = self.status == "regressed" and self.fallen and metric not in self.fallen
        return "pass" if is_elsewhere else self.status


@dataclass(frozen=True)
class Column:
    night: Sweep
    when: str
    build: str
    squares: dict[Setting, Square]


def build_label(sweep: Sweep, asked: str, cells: Sequence[Tested]) -> str:
    """A version, a commit or an image's tag."""
    name = build_of(sweep, asked)
    try:
        spec = parse_spec(name)
    except InputError:
        return name.split()[0]
    if isinstance(spec, Image):
        repository, _, digest = spec.name.partition("@")
        return digest[:19] or repository.rpartition("/")[2].rpartition(":")[2]
    if isinstance(spec, Commit):
        branch = asked.rpartition("@")[2]
        return short(spec.rev) if spec.rev.startswith(branch) else f"{branch} {short(spec.rev)}"
    return next((cell.build.split()[0].rstrip(",") for cell in cells if cell.build != name), name).rpartition(
        "/"
    )[2]


def _tries(cell: Tested, entries: Mapping[str, Entry]) -> list[Entry]:
    found = [entries[run] for run in cell.runs if run in entries]
    return sorted(found, key=lambda entry: ("fail", "pass", "untestable").index(entry.verdict))


def status_of(sweep: Sweep, cell: Tested) -> str:
    losses = (*sweep.known, *sweep.standing, *(one for one in sweep.changes if one.is_bad))
    if cell.verdict == "pass" and any(remark.run in cell.runs for remark in losses):
        return "regressed"
    return cell.verdict or "untestable"


def _fallen(sweep: Sweep, cell: Tested) -> frozenset[str]:
    """Each name is without its step."""
    losses = (one for one in sweep.changes if one.is_bad and one.run in cell.runs)
    names = frozenset(one.metric.rpartition(".")[2] for one in losses if one.metric)
    return names | {"kv_cache_tokens"} if "kv_cache_gib" in names else names  # The gate names only one.


def _when(nights: Sequence[Sweep]) -> list[str]:
    days = Counter(night.started.date() for night in nights)
    minutes = Counter(f"{night.started:%F %R}" for night in nights)

    def pattern(night: Sweep) -> str:
        if days[night.started.date()] == 1:
            return "%m-%d"
        return "%m-%d %R" if minutes[f"{night.started:%F %R}"] == 1 else "%m-%d %T"

    return [night.started.strftime(pattern(night)) for night in nights]


def columns(nights: Sequence[Sweep], entries: Mapping[str, Entry]) -> list[Column]:
    """Oldest first. What could not run stands in the row of the hardware that it last ran on."""
    found: list[Column] = []
    usual: dict[tuple[str, str, str], str] = {}
    for cell in (cell for night in reversed(nights) for cell in night.cells):
        for entry in (one for one in _tries(cell, entries) if one.verdict != "untestable"):
            usual[cell.scenario, cell.profile, cell.backend] = entry.hardware
    for night, when in zip(nights, _when(nights), strict=True):
        by_build: dict[str, list[Tested]] = {asked: [] for asked in night.builds}
        for cell in night.cells:
            by_build.setdefault(cell.asked or cell.build, []).append(cell)
        for asked, cells in by_build.items() or [("", [])]:
            label = build_label(night, asked, cells) if asked in night.builds else asked
            found.append(column := Column(night, when, label, {}))
            for cell in cells:
                tries, name = _tries(cell, entries), (cell.scenario, cell.profile, cell.backend)
                status = status_of(night, cell)
                if status != "untestable":
                    usual[name] = tries[0].hardware if tries else cell.hardware or usual.get(name, "")
                setting = Setting(*name, usual.get(name, ""), cell.dry)
                column.squares[setting] = Square(status, tries, label, when, _fallen(night, cell))
    return found


def rows(found: Sequence[Column]) -> list[Setting]:
    return sorted({setting for column in found for setting in column.squares})


def _version_of(entry: Entry) -> Version | None:
    with contextlib.suppress(InvalidVersion):
        version = Version(entry.build.split()[0].rstrip(","))
        return Version(version.public) if any(version.release) else None  # A clone with no tags gives 0.0.0.
    return None


def _single_run(entry: Entry) -> Square:
    version, commit = _version_of(entry), short(entry.commit or "")
    label = str(version or commit or entry.build.split()[0].rpartition("/")[2])
    is_changed = entry.modified or " + " in entry.build
    when = entry.started[5:16].replace("T", " ")
    return Square(entry.verdict, [entry], f"{label}*" if is_changed else label, when, is_of_a_night=False)


def histories(found: Sequence[Column], entries: Sequence[Entry]) -> dict[Setting, list[Square]]:
    """What the plots show. A setting that no night ran has a square for each run, ordered by version."""
    by_setting: dict[Setting, list[Square]] = {}
    for column in found:
        for setting, square in column.squares.items():
            by_setting.setdefault(setting, []).append(square)
    in_nights = {setting[:4] for setting in by_setting}
    single = (one for one in entries if one.series[:4] not in in_nights and one.verdict != "untestable")
    for entry in sorted(single, key=lambda entry: _version_of(entry) or Version("0")):
        by_setting.setdefault(Setting(*entry.series[:4]), []).append(_single_run(entry))
    return dict(sorted(by_setting.items()))
