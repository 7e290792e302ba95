"""Short names for content."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path


def digest(parts: Iterable[str | bytes]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        data = os.fsencode(part)
        hasher.update(b"%d:" % len(data) + data)
    return hasher.hexdigest()[:16]


def digest_files(root: Path, files: Iterable[Path]) -> str:
    return digest(part for file in files for part in (str(file.relative_to(root)), file.read_bytes()))


def canonical_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
