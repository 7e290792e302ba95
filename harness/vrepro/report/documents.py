"""Reads what sweeps, bisects, matrices and triages have left beside their journals."""

from datetime import datetime
from pathlib import Path
from typing import TypeVar

from vrepro.errors import InputError
from vrepro.search.bisect.result import ANSWER_FILE, BisectResult
from vrepro.search.journal import SEARCHES_FOLDER, started_at
from vrepro.search.matrix.table import MATRIX_FILE, Matrix
from vrepro.search.sweep.culprits import culprit_sentence
from vrepro.search.sweep.summary import SWEEP_FILE, Sweep
from vrepro.search.sweep.unfinished import unfinished_sweep
from vrepro.search.triage.result import TRIAGE_FILE, Triage
from vrepro.store.folders import read_document
from vrepro.store.masking import masked_record

Document = TypeVar("Document", Sweep, BisectResult, Matrix, Triage)


class Documents:
    """Each kind by its folder's name; sweeps oldest first."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self.problems: list[str] = []
        self.sweeps = dict(sorted(self._read(SWEEP_FILE, Sweep).items(), key=lambda pair: pair[1].started))
        self._add_unfinished_nights()
        self.bisects = self._read(ANSWER_FILE, BisectResult)
        self.matrices = self._read(MATRIX_FILE, Matrix)
        self.triages = self._read(TRIAGE_FILE, Triage)
        for change in (change for sweep in self.sweeps.values() for change in sweep.changes):
            # The first release stored a terser note.
            if change.culprit and (answer := self.bisects.get(change.bisect or "")) and answer.culprit:
                change.bisect_note = culprit_sentence(change, answer)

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
        """Those after the last that finished, which would otherwise stand for tonight."""
        last = self.nights[-1] if self.nights else None
        for folder in sorted((self._store / SEARCHES_FOLDER).glob("sweep-*/")):
            started = None if folder.name in self.sweeps else started_at(folder)
            if started and (not last or started > last.started):
                self.sweeps[folder.name] = masked_record(unfinished_sweep(folder, started))

    def _read(self, name: str, kind: type[Document]) -> dict[str, Document]:
        found = {}
        for path in sorted((self._store / SEARCHES_FOLDER).glob(f"*/{name}")):
            try:
                found[path.parent.name] = masked_record(read_document(path, kind, "delete its folder"))
            except InputError as error:
                self.problems.append(str(error))
        return found
