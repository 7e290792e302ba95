"""Short names for content."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from stat import S_ISREG

_COARSEST_TICK_NS = 2 * 10**9


def digest(parts: Iterable[str | bytes]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        data = os.fsencode(part)
        hasher.update(b"%d:" % len(data) + data)
    return hasher.hexdigest()[:16]


def digest_files(root: Path, files: Iterable[Path]) -> str:
    return digest(part for file in files for part in (str(file.relative_to(root)), file.read_bytes()))


def digest_named(root: Path, names: Iterable[str]) -> str:
    """As `digest_files`, for those of the relative paths that are files.

    Files whose sizes and times are as at the last call are not read again.
    """
    stamps = []
    for name in names:
        with contextlib.suppress(OSError):
            if S_ISREG((stat := os.stat(f"{root}/{name}")).st_mode):  # noqa: PTH116
                stamps.append((name, stat.st_ino, stat.st_size, stat.st_ctime_ns))
    # A file that has just changed could change again within the same tick of the file system's clock.
    is_settled = all(changed < time.time_ns() - _COARSEST_TICK_NS for *_, changed in stamps)
    return (_remembered if is_settled else _digest_stamped)(root, tuple(stamps))


def _digest_stamped(root: Path, stamps: tuple[tuple[str, int, int, int], ...]) -> str:
    return digest(part for name, *_ in stamps for part in (name, (root / name).read_bytes()))


_remembered = lru_cache(maxsize=4)(_digest_stamped)


def canonical_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
