"""Reads what sweeps, bisects, matrices and triages have left beside their journals."""

from collections.abc import Callable, Collection
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from vrepro.errors import InputError
from vrepro.nights.summary import SWEEP_FILE, Sweep, read_sweep
from vrepro.nights.unfinished import unfinished_sweep
from vrepro.search.bisect.result import ANSWER_FILE, BisectResult
from vrepro.search.journal import started_at
from vrepro.search.matrix.table import MATRIX_FILE, Matrix
from vrepro.search.triage.result import TRIAGE_FILE, Triage
from vrepro.store.folders import SEARCHES_FOLDER, read_document
from vrepro.store.masking import masked_record

Document = TypeVar("Document", Sweep, BisectResult, Matrix, Triage)


def _reader(kind: type[Document]) -> Callable[[Path], Document]:
    return lambda path: read_document(path, kind, "delete its folder")


class Documents:
    """Each kind by its folder's name; sweeps oldest first."""

    def __init__(self, store: Path, secrets: Collection[str] = ()) -> None:
        self._store, self._secrets = store, secrets
        self.problems: list[str] = []
        self.sweeps = dict(
            sorted(self._read(SWEEP_FILE, read_sweep).items(), key=lambda pair: pair[1].started)
        )
        self._add_unfinished_nights()
        self.bisects = self._read(ANSWER_FILE, _reader(BisectResult))
        self.matrices = self._read(MATRIX_FILE, _reader(Matrix))
        self.triages = self._read(TRIAGE_FILE, _reader(Triage))

    def started(self, name: str) -> datetime | None:
        return started_at(self._store / SEARCHES_FOLDER / name)

    @property
    def nights(self) -> list[Sweep]:
        return [sweep for sweep in self.sweeps.values() if sweep.purpose == "night"]

    @property
    def last_sweep(self) -> Sweep | None:
        """The last night; or in a store that has none, the last trial or gate."""
        return next(reversed(self.nights or list(self.sweeps.values())), None)

    def _add_unfinished_nights(self) -> None:
        """Adds unfinished sweeps after the last night, so that an old night is not shown as tonight."""
        last = self.nights[-1] if self.nights else None
        for folder in sorted((self._store / SEARCHES_FOLDER).glob("sweep-*/")):
            started = None if folder.name in self.sweeps else started_at(folder)
            if started and (not last or started > last.started):
                self.sweeps[folder.name] = masked_record(unfinished_sweep(folder, started), self._secrets)

    def _read(self, name: str, read: Callable[[Path], Document]) -> dict[str, Document]:
        found = {}
        for path in sorted((self._store / SEARCHES_FOLDER).glob(f"*/{name}")):
            try:
                found[path.parent.name] = masked_record(read(path), self._secrets)
            except InputError as error:
                self.problems.append(str(error))
        return found
