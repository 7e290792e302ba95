"""A SQLite index of the result folders. It is rebuilt from them, so it may be deleted at any time."""

import contextlib
import os
import sqlite3
from datetime import UTC
from pathlib import Path
from typing import NamedTuple

from vrepro.errors import InputError
from vrepro.records import ACCEPTED_FILE, Result
from vrepro.redaction import REDACTED, redact
from vrepro.store.baselines import accepted_at
from vrepro.store.folders import RESULT_FILE, read_result
from vrepro.store.lines import Line, line_of
from vrepro.store.masking import known_secrets

INDEX_FILE = "index.sqlite"
_LAYOUT = 5


class Series(NamedTuple):
    """Runs that may be compared, whatever their builds."""

    scenario: str
    profile: str
    backend: str
    hardware: str
    content: str | None


class Entry(NamedTuple):
    id: str
    scenario: str
    profile: str
    backend: str
    hardware: str
    content: str | None
    started: str
    """In UTC, so that it sorts as text."""
    seconds: float
    build: str
    verdict: str
    title: str | None
    signature: str | None
    kv_cache_gib: float | None
    accuracy: float | None
    questions: int | None
    throughput: float | None
    boot_seconds: float | None
    sweep: str | None
    asked_build: str | None
    accepted: str | None
    gpus: int
    commit: str | None
    modified: bool
    line_name: str | None
    line_additions: str | None
    asked_aiter: str | None
    kv_cache_tokens: int | None
    accuracy_label: str | None

    @property
    def series(self) -> Series:
        return Series(*self[1:6])

    @property
    def line(self) -> Line | None:
        """None for a run that is no night's."""
        return Line(self.line_name, self.line_additions or "") if self.line_name else None


_COLUMNS = ", ".join(f"[{name}]" for name in Entry._fields)


def series_of(result: Result) -> Series:
    return Series(result.scenario, result.profile, result.backend, result.hardware.key, result.content)


def _entry(folder: Path) -> Entry:
    result = read_result(folder)
    failure, metrics, night = result.failure, result.metrics, result.night
    scored = (step.metrics for step in result.steps if step.metrics.get("accuracy", -1) == metrics.accuracy)
    line = line_of(night, result.build) if night else None
    return Entry(
        folder.name,
        *series_of(result),
        started=result.started.astimezone(UTC).isoformat(timespec="microseconds"),
        seconds=result.seconds,
        build=str(result.build),
        verdict=result.verdict,
        title=redact(failure.title, known_secrets(folder)) if failure else None,
        signature=failure.signature if failure else None,
        kv_cache_gib=metrics.kv_cache_gib,
        accuracy=metrics.accuracy,
        questions=next(scored, {}).get("questions"),
        throughput=metrics.throughput,
        boot_seconds=metrics.boot_seconds,
        sweep=night.sweep if night else None,
        asked_build=night.build if night else None,
        accepted=accepted_at(folder) if result.verdict != "untestable" else None,
        gpus=result.hardware.gpus,
        commit=result.build.commit,
        modified=result.build.modified,
        line_name=line.name if line else None,
        line_additions=line.additions if line else None,
        asked_aiter=night.aiter if night else None,
        kv_cache_tokens=metrics.kv_cache_tokens,
        accuracy_label=metrics.accuracy_label,
    )


def _stamps(store: Path) -> dict[str, str]:
    """A stamp for each run, which changes with its result or acceptance. Avoids `Path`, which is slow."""
    stamps = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(store) as folders:
        for folder in folders:
            with contextlib.suppress(OSError):
                result = os.stat(f"{folder.path}/{RESULT_FILE}")  # noqa: PTH116
                stamps[folder.name] = f"{result.st_mtime_ns} {result.st_size}"
                stamps[folder.name] += f" {os.stat(f'{folder.path}/{ACCEPTED_FILE}').st_mtime_ns}"  # noqa: PTH116
    return stamps


class Index:
    """A snapshot of the store at the time of opening."""

    def __init__(self, store: Path) -> None:
        self.store = store
        try:
            self._open(store / INDEX_FILE)
        except sqlite3.Error as error:
            if not isinstance(error, sqlite3.OperationalError):  # damaged, rather than locked or read-only
                (store / INDEX_FILE).unlink(missing_ok=True)
            self._open(":memory:")

    def _open(self, path: Path | str) -> None:
        self._database = database = sqlite3.connect(path, timeout=60, isolation_level=None)
        with database:
            database.execute("BEGIN IMMEDIATE")
            if database.execute("PRAGMA user_version").fetchone()[0] != _LAYOUT:
                for table in ("runs", "seen"):
                    database.execute(f"DROP TABLE IF EXISTS {table}")
                database.execute(f"CREATE TABLE runs ({_COLUMNS}, PRIMARY KEY (id))")
                database.execute("CREATE INDEX by_scenario ON runs (scenario, started)")
                database.execute("CREATE TABLE seen (id PRIMARY KEY, stamp, problem)")
                database.execute(f"PRAGMA user_version = {_LAYOUT}")
            self._follow_folders()

    def _follow_folders(self) -> None:
        database, stamps = self._database, _stamps(self.store)
        # What could not be read is tried again: a newer vrepro may be asking.
        seen = dict(database.execute("SELECT id, IIF(problem IS NULL, stamp, '') FROM seen"))
        for table in ("runs", "seen"):
            outdated = ([name] for name, stamp in seen.items() if stamps.get(name) != stamp)
            database.executemany(f"DELETE FROM {table} WHERE id = ?", outdated)
        insert = f"INSERT INTO runs VALUES ({', '.join('?' * len(Entry._fields))})"
        for name, stamp in stamps.items():
            if seen.get(name) != stamp:
                problem = None
                try:
                    database.execute(insert, _entry(self.store / name))
                except (InputError, OSError) as error:
                    problem = str(error)
                database.execute("INSERT INTO seen VALUES (?, ?, ?)", (name, stamp, problem))

    def unread(self) -> dict[str, str]:
        """The runs that are left out, each with why."""
        return dict(self._database.execute("SELECT id, problem FROM seen WHERE problem NOT NULL ORDER BY id"))

    def problems(self) -> list[str]:
        return list(self.unread().values())

    def entries(self, scenario: str | None = None, limit: int = -1) -> list[Entry]:
        """Oldest first; with a `limit`, the newest so many."""
        where, values = ("WHERE scenario = ?", [scenario]) if scenario else ("", [])
        rows = self._database.execute(
            f"SELECT * FROM runs {where} ORDER BY started DESC LIMIT ?", [*values, limit]
        )
        return list(map(Entry._make, rows))[::-1]

    def quoted_secrets(self) -> set[str]:
        """The secrets that failures' titles quote. The summaries of sweeps and searches copy those titles."""
        found: set[str] = set()
        for (run,) in self._database.execute("SELECT id FROM runs WHERE instr(title, ?)", [REDACTED]):
            with contextlib.suppress(OSError):  # pruned meanwhile
                found.update(known_secrets(self.store / run))
        return found

    def scenarios(self) -> list[str]:
        return [row[0] for row in self._database.execute("SELECT DISTINCT scenario FROM runs ORDER BY 1")]

    def baselines(self) -> dict[tuple[Series, Line | None], Entry]:
        """The run of each series and line that was accepted last. One made by hand serves every line."""
        rows = self._database.execute("SELECT * FROM runs WHERE accepted NOT NULL ORDER BY accepted")
        found: dict[tuple[Series, Line | None], Entry] = {}
        for entry in map(Entry._make, rows):
            if not entry.line:
                found = {key: one for key, one in found.items() if key[0] != entry.series}
            found[entry.series, entry.line] = entry
        return found

    def close(self) -> None:
        self._database.close()
