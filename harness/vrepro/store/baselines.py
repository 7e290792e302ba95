"""A run becomes a baseline by a small file in its own folder."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from vrepro.errors import InputError
from vrepro.records import ACCEPTED_FILE
from vrepro.store.folders import write_whole


def accept(folder: Path, by: Literal["user", "sweep"]) -> None:
    at = datetime.now(UTC).isoformat(timespec="microseconds")
    write_whole(folder / ACCEPTED_FILE, json.dumps({"at": at, "by": by}) + "\n")


def accepted_at(folder: Path) -> str | None:
    path = folder / ACCEPTED_FILE
    try:
        return str(json.loads(path.read_bytes())["at"])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged; delete it, and accept the run again") from error
