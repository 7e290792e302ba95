"""The one way out of the store. Pages, reports and exports are made from what these functions give.

A run is masked when it is stored too, but by the rules of the vrepro that stored it.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import yaml

from vrepro.records import Record
from vrepro.redaction import redact, redact_within
from vrepro.scenario import dump_yaml
from vrepro.scenario.secrets import masked_document, masked_input, secret_values, secrets_of_inputs
from vrepro.store.folders import RESULT_FILE, SCENARIO_FILE, read_result
from vrepro.store.migrations import with_profile

R = TypeVar("R", bound=Record)


def masked_record(record: R, known: Collection[str] = ()) -> R:
    text = record.model_dump_json()
    if not known and redact(text) == text:  # JSON may spell a known value in another way.
        return record
    return record.model_validate(redact_within(json.loads(text), known))


def _document(path: Path) -> dict[str, Any]:
    with contextlib.suppress(yaml.YAMLError, OSError, TypeError, ValueError):
        return dict(yaml.load(path.read_bytes(), yaml.CSafeLoader))
    return {}


def _masked_evidence(path: Path, data: bytes, known: list[str]) -> bytes:
    text = data.decode(errors="surrogateescape")
    if path.name == SCENARIO_FILE and (document := _document(path)):
        text = text if (safe := masked_document(document)) == document else dump_yaml(safe)
        text = with_profile(text, read_result(path.parent).profile)
    elif path.name == RESULT_FILE and redact(text, known) != text:
        text = json.dumps(redact_within(json.loads(text), known), indent=1)
    else:
        text = redact(text, known)
    return text.encode(errors="surrogateescape")


def _files_of(run: Path) -> dict[Path, Path]:
    found = (Path(folder, file) for folder, _, files in os.walk(run) for file in files)
    return {file.relative_to(run): file for file in found}


def known_secrets(run: Path) -> list[str]:
    """Those in the run's own scenario and inputs. An older vrepro stored them, and quoted them in titles."""
    inputs = (file for name, file in _files_of(run).items() if "inputs" in name.parts)
    return [*secrets_of_inputs(inputs), *secret_values(_document(run / SCENARIO_FILE))]


def masked_copy(run: Path, target: Path) -> list[str]:
    """Fills `target` with the run's files, and returns their names. Those with no secret are hard links."""
    files = _files_of(run)
    inputs = {name for name in files if "inputs" in name.parts}
    known = known_secrets(run)
    names = [name for name in files if name in inputs or not name.name.startswith(".")]
    for name in names:
        data = files[name].read_bytes()
        safe = masked_input(data, known) if name in inputs else _masked_evidence(files[name], data, known)
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if safe != data:
            (target / name).write_bytes(safe)
            continue
        try:
            os.link(files[name], target / name)
        except OSError:  # Some file systems have no hard links.
            shutil.copyfile(files[name], target / name)
    return [name.as_posix() for name in names]
