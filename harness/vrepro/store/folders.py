"""The store: one folder a run. A folder is a result once it holds `result.json`, which is written last."""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ValidationError

from vrepro.errors import InputError, UntestableError
from vrepro.records import Record, Result
from vrepro.scenario import Scenario, dump_yaml, load_scenario
from vrepro.scenario.files import gather_inputs
from vrepro.scenario.load import FULL
from vrepro.scenario.secrets import masked_input, secret_values, secrets_of_inputs, split_secrets
from vrepro.store.migrations import with_result_fields
from vrepro.text import suggestion

RESULT_FILE = "result.json"
SCENARIO_FILE = "scenario.yaml"
HANDLE_FILE = "job.json"
SEARCHES_FOLDER = "searches"
JOURNAL_FILE = "journal.jsonl"

Document = TypeVar("Document", bound=Record)


def write_whole(path: Path, text: str) -> None:
    """A reader, also after a crash, finds the old file or the new one and never a part."""
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with unfinished.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        unfinished.rename(path)
    except OSError as error:
        unfinished.unlink(missing_ok=True)
        raise UntestableError(f"cannot write {path}: {error.strerror}; free some space") from error


def write_result(folder: Path, result: Result) -> None:
    write_whole(folder / RESULT_FILE, result.model_dump_json(indent=1) + "\n")


def stored_text(scenario: Scenario, profile: str) -> str:
    """It ends with the profile, so that a run of that file is named as the first run was."""
    return dump_yaml(scenario.to_document() | ({} if profile == FULL else {"profile": profile}))


class RunFolder:
    """The folder of a run that is under way."""

    def __init__(self, store: Path, scenario: Scenario, profile: str = FULL) -> None:
        self.started = datetime.now(UTC)
        self.id = f"{self.started:%Y%m%d-%H%M%S}-{scenario.name}-{secrets.token_hex(3)}"
        self.path = store / self.id
        self._begun: set[str] = set()
        portable, inputs = gather_inputs(split_secrets(scenario)[0])
        try:
            known = [*secrets_of_inputs(inputs.values()), *secret_values(scenario.to_document())]
            self.path.mkdir(parents=True)
            (self.path / SCENARIO_FILE).write_text(stored_text(portable, profile), encoding="utf-8")
            for name, source in inputs.items():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).write_bytes(masked_input(source.read_bytes(), known))
        except OSError as error:
            shutil.rmtree(self.path, ignore_errors=True)
            raise InputError(
                f"cannot store results in {store}: {error}; choose a folder with --results"
            ) from error

    @classmethod
    def reopen(cls, path: Path, started: datetime) -> Self:
        folder = cls.__new__(cls)
        folder.started, folder.id, folder.path, folder._begun = started, path.name, path, set()
        return folder

    def append(self, name: str, data: bytes) -> None:
        """A client that attaches again gets each file from its start."""
        if re.fullmatch(r"\w[\w.-]*", name) and name not in (RESULT_FILE, SCENARIO_FILE, HANDLE_FILE):
            with (self.path / name).open("ab" if name in self._begun else "wb") as file:
                file.write(data)
            self._begun.add(name)

    def finish(self, result: Result) -> None:
        write_result(self.path, result)
        (self.path / HANDLE_FILE).unlink(missing_ok=True)


def read_document(
    path: Path, kind: type[Document], fix: str, migrate: Callable[[Any], object] = lambda old: old
) -> Document:
    """`kind` has a field `format`, whose default is the newest that we know. `fix` is for a damaged file."""
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > kind.model_fields["format"].default:
            raise InputError(
                f"{path} has format {document['format']}, from a newer vrepro; upgrade to read it"
            )
        return kind.model_validate(migrate(document))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; that run may not have finished") from error
    except (ValueError, LookupError, TypeError) as error:
        detail = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        raise InputError(f"{path} is damaged ({detail}); {fix}") from error


def read_result(folder: Path) -> Result:
    return with_result_fields(read_document(folder / RESULT_FILE, Result, f"run its {SCENARIO_FILE} again"))


def read_records(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a JSON Lines file; none if it is missing."""
    records = []
    with contextlib.suppress(OSError):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict)]


def read_scenario(folder: Path) -> Scenario:
    """The scenario as it was run, pointing at the stored copies of its files."""
    return load_scenario(str(folder / SCENARIO_FILE)).resolve()


def find_run(name: str, store: Path) -> Path:
    """The folder that `name` means: a path, an id or its start, a scenario's last run, or `latest`."""
    if os.path.isfile(name) and Path(name).name == RESULT_FILE:  # noqa: PTH113 - never raises
        return Path(name).parent
    for folder in (Path(name), store / name):
        if os.path.isfile(folder / RESULT_FILE):  # noqa: PTH113
            return folder
        if os.path.isfile(folder / HANDLE_FILE):  # noqa: PTH113
            raise InputError(f"{folder.name} has no result yet; `vrepro attach` collects it")
    files = sorted(
        store.glob(f"*/{RESULT_FILE}"), key=lambda file: (file.parent.name[:15], file.stat().st_mtime)
    )
    runs = {file.parent: file.parent.name[16:].rpartition("-")[0] for file in files}
    if newest_last := [folder for folder, scenario in runs.items() if name in ("latest", scenario)]:
        return newest_last[-1]
    started_so = [
        folder for folder in runs if folder.name.startswith(name) or folder.name.endswith(f"-{name}")
    ]
    if len(started_so) == 1:
        return started_so[0]
    if started_so:
        raise InputError(
            f"'{name}' fits {len(started_so)} runs, such as {started_so[-1].name}; give the whole id"
        )
    known = [folder.name for folder in runs][-5:]
    fix = suggestion(name, known) if known else "it holds no run; give the store with --results"
    raise InputError(f"there is no run '{name}' in {store}; {fix}")
