"""Removes old results, but none that a later sweep or an unfinished search would miss."""

import contextlib
import shutil
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from filelock import lock_descriptor

from vrepro.errors import InputError
from vrepro.nights.summary import finished_nights
from vrepro.runs.handle import is_followed
from vrepro.store.folders import (
    HANDLE_FILE,
    JOURNAL_FILE,
    RESULT_FILE,
    SCENARIO_FILE,
    SEARCHES_FOLDER,
    read_records,
)
from vrepro.store.index import Entry, Index


def _is_running(journal: Path) -> bool:
    with journal.open("rb") as file:
        return not lock_descriptor(file.fileno(), blocking=False)


def _last_of_each_line(entries: Iterable[Entry]) -> list[Entry]:
    return list({(entry.series, entry.line): entry for entry in entries}.values())


def expired(store: Path, days: float) -> list[Path]:
    """Kept whatever their age: baselines, each line's last night and last pass, and what cannot be read."""
    oldest = datetime.now(UTC) - timedelta(days=days)
    with contextlib.closing(Index(store)) as index:
        entries = index.entries()
    reported = {run for night in finished_nights(store) for cell in night.cells for run in cell.runs}
    nights = [entry for entry in entries if entry.id in reported and entry.verdict != "untestable"]
    # The last pass holds the metrics that were last reported, which a crashed night lacks.
    last = _last_of_each_line(nights) + _last_of_each_line(one for one in nights if one.verdict == "pass")
    last_nights, last_sweeps = {(one.series, one.sweep) for one in last}, {one.sweep for one in last}
    # An earlier baseline still serves for a metric that the latest lacks.
    kept = {entry.id for entry in entries if entry.accepted}
    kept |= {one.id for one in entries if one.sweep and (one.series, one.sweep) in last_nights}
    folders = []
    for journal in (store / SEARCHES_FOLDER).glob(f"*/{JOURNAL_FILE}"):
        if journal.stat().st_mtime > oldest.timestamp() or _is_running(journal):
            kept |= {line["run"] for line in read_records(journal) if isinstance(line.get("run"), str)}
        elif journal.parent.name not in last_sweeps:
            folders.append(journal.parent)
    folders += [
        store / entry.id for entry in entries if entry.started < oldest.isoformat() and entry.id not in kept
    ]
    for folder in (scenario.parent for scenario in store.glob(f"[0-9]*/{SCENARIO_FILE}")):
        is_abandoned = not any((folder / name).exists() for name in (RESULT_FILE, HANDLE_FILE))
        if is_abandoned and folder.stat().st_mtime < oldest.timestamp() and not is_followed(folder):
            folders.append(folder)
    return sorted(folders)


def remove(folder: Path) -> None:
    # The result goes first, so that an interrupt leaves no result without its evidence.
    try:
        (folder / RESULT_FILE).unlink(missing_ok=True)
        shutil.rmtree(folder)
    except OSError as error:
        raise InputError(f"cannot remove {folder}: {error.strerror}; make the store writable") from error
