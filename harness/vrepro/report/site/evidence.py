"""A run's files inside the site, so that the site is whole wherever it is copied."""

import contextlib
import os
import re
import shutil
import zipfile
from functools import lru_cache
from pathlib import Path

import yaml

from vrepro.records import Result
from vrepro.scenario import dump_yaml
from vrepro.scenario.secrets import masked_document
from vrepro.store.folders import SCENARIO_FILE, profile_line

RERUN_FILE = "rerun.zip"


@lru_cache(maxsize=256)
def _brought_up_to_date(text: str, profile: str) -> str:
    """The first release masked fewer secrets, and left the profile out."""
    with contextlib.suppress(yaml.YAMLError, AttributeError):
        document = yaml.load(text, yaml.CSafeLoader)
        if (safe := masked_document(document)) != document:
            text = dump_yaml(safe)
    return text if re.search("(?m)^profile:", text) else text + profile_line(profile)


def _link(source: str, target: str) -> None:
    """A hard link takes no space. Some file systems have none."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def publish(run: Path, result: Result, target: Path) -> list[str]:
    """Puts the run's files in `target`, and returns their names there. Plain strings, since Path is slow."""
    shutil.rmtree(target, ignore_errors=True)
    names = []
    for folder, _, files in os.walk(run):
        inside = f"{folder}/".removeprefix(f"{run}/")
        os.makedirs(f"{target}/{inside}", exist_ok=True)  # noqa: PTH103
        for file in (file for file in files if not file.startswith(".")):
            names.append(name := inside + file)
            if file == SCENARIO_FILE and not inside.startswith("inputs/"):
                text = (run / name).read_text(encoding="utf-8", errors="replace")
                (target / name).write_text(_brought_up_to_date(text, result.profile), encoding="utf-8")
            else:
                _link(f"{run}/{name}", f"{target}/{name}")
    if result.failure and (inputs := [name for name in names if name.startswith("inputs/")]):
        with zipfile.ZipFile(
            target / RERUN_FILE, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False
        ) as archive:
            for name in filter(names.__contains__, (SCENARIO_FILE, *inputs)):
                archive.write(target / name, name)
        names.append(RERUN_FILE)
    return sorted(names, key=lambda name: ("/" in name, name))
