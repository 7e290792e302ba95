"""A search's journal: one JSON object a line, only ever appended to. Replaying it restores the search.

It names runs by id, since the result folders are the truth. docs/bisect.md describes the format.
"""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from filelock import lock_descriptor
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from vrepro.errors import InputError, UntestableError
from vrepro.store.folders import JOURNAL_FILE, SEARCHES_FOLDER

JOURNAL_FORMAT = 1


class Start(BaseModel):
    type: Literal["start"] = "start"
    format: int = JOURNAL_FORMAT
    at: datetime
    fresh: bool = False
    """Nothing from before this line counts."""
    question: dict[str, Any] = {}


class Ran(BaseModel):
    type: Literal["run"] = "run"
    stage: str
    key: str
    """What was tried, in the search's own words."""
    run: str
    reused: bool = False


class End(BaseModel):
    type: Literal["end"] = "end"
    outcome: str


Entry = Start | Ran | End
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="type")])


class BusyError(InputError):
    """Another process holds the journal."""


class _Versioned(BaseModel):
    format: int = JOURNAL_FORMAT


def started_at(folder: Path) -> datetime | None:
    """When the search in this folder began; or was last written to, if its journal does not say."""
    try:
        with (folder / JOURNAL_FILE).open("rb") as file:
            return Start.model_validate_json(file.readline()).at
    except (OSError, ValidationError):
        return datetime.fromtimestamp(folder.stat().st_mtime, UTC) if folder.exists() else None


class Journal:
    """Open for one process at a time. The kernel drops the lock of one that is killed."""

    def __init__(self, store: Path, name: str, question: dict[str, Any], *, fresh: bool = False) -> None:
        self.folder = store / SEARCHES_FOLDER / name
        self.path = self.folder / JOURNAL_FILE
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b")
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error}; choose a folder with --results") from error
        try:
            if not lock_descriptor(self._file.fileno(), blocking=False):
                raise BusyError(f"this search is already running ({self.path}); wait for it, or stop it")
            self._entries = self._read()
        except InputError:
            self._file.close()
            raise
        # The same command must go on after a kill, also when it holds --fresh.
        if not self._entries or (fresh and (not self.start.fresh or isinstance(self._entries[-1], End))):
            self._entries = []
            self.append(Start(at=datetime.now(UTC), fresh=fresh, question=question))

    def _read(self) -> list[Entry]:
        """The entries from the last start on."""
        self._file.seek(0)
        *lines, torn = self._file.read().split(b"\n")
        entries: list[Entry] = []
        for number, line in enumerate(lines, 1):
            try:
                if (found := _Versioned.model_validate_json(line).format) > JOURNAL_FORMAT:
                    raise InputError(f"{self.path} has format {found}, from a newer vrepro; upgrade to go on")
                entry: Entry | None = _ENTRY.validate_json(line)
            except ValidationError:
                entry = None
            if not entry or not (entries or isinstance(entry, Start)):
                raise InputError(
                    f"{self.path}:{number} is damaged; delete the file: its runs will still count"
                )
            entries = [entry] if isinstance(entry, Start) else [*entries, entry]
        if torn:  # a kill cut the last line short
            self._file.truncate(self._file.tell() - len(torn))
        return entries

    @property
    def start(self) -> Start:
        assert isinstance(self._entries[0], Start)
        return self._entries[0]

    def runs(self, stage: str) -> list[tuple[Ran, bool]]:
        """Each run of the stage, and whether the search has come to an end since."""
        ended = max((at for at, entry in enumerate(self._entries) if isinstance(entry, End)), default=0)
        return [
            (entry, at < ended)
            for at, entry in enumerate(self._entries)
            if isinstance(entry, Ran) and entry.stage == stage
        ]

    def append(self, entry: Entry) -> None:
        self._entries.append(entry)
        try:
            os.write(self._file.fileno(), entry.model_dump_json().encode() + b"\n")
            os.fsync(self._file.fileno())
        except OSError as error:
            fix = "free some space; the same command goes on from here"
            raise UntestableError(f"cannot write {self.path}: {error.strerror}; {fix}") from error

    def __enter__(self) -> Self:
        return self

    def close(self) -> None:
        self._file.close()

    def __exit__(self, *_: object) -> None:
        self.close()
