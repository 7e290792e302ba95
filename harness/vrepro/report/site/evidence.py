"""A run's files inside the site, so that the site is whole wherever it is copied."""

import shutil
import zipfile
from pathlib import Path

from vrepro.records import Result
from vrepro.store.folders import SCENARIO_FILE, read_result
from vrepro.store.masking import masked_copy

RERUN_FILE = "rerun.zip"


def publish(run: Path, target: Path) -> tuple[Result, list[str]]:
    """Puts the run's files in `target`. Returns its result as it stands there, and their names."""
    shutil.rmtree(target, ignore_errors=True)
    names, result = masked_copy(run, target), read_result(target)
    if result.failure and (inputs := [name for name in names if name.startswith("inputs/")]):
        with zipfile.ZipFile(
            target / RERUN_FILE, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False
        ) as archive:
            for name in filter(names.__contains__, (SCENARIO_FILE, *inputs)):
                archive.write(target / name, name)
        names.append(RERUN_FILE)
    return result, sorted(names, key=lambda name: ("/" in name, name))
