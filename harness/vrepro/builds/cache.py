"""The cache of environments, trees and models: one folder an entry, named by its content.

An entry is made under another name and renamed when whole, so an interrupt leaves nothing that looks ready.
Users hold a shared lock on it, which keeps eviction away; the kernel drops the locks of the dead.
"""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from pydantic import ByteSize, TypeAdapter, ValidationError

from vrepro.errors import UntestableError
from vrepro.paths import cache_root

KINDS = ("trees", "environments", "repositories", "models", "jit", "node", "lines")
LIMIT_VARIABLE = "VREPRO_CACHE_LIMIT"
_DEFAULT_LIMIT = "60GB"
# Evicting more than is needed spares the next entries a walk over the whole cache.
_SHARE_KEPT = 0.8
_PARTIAL = ".partial"
_DAY = 86400


def _lock_path(path: Path, purpose: str) -> Path:
    return path.parent / ".locks" / f"{path.name.removesuffix(_PARTIAL)}.{purpose}"


def writing(path: Path) -> FileLock:
    """The lock for changing an entry."""
    return FileLock(_lock_path(path, "write"))


def size_limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT
    # A bare 60 would mean 60 bytes, and empty the cache after every run.
    with contextlib.suppress(ValidationError):
        if text.strip()[-1:].isalpha():
            return TypeAdapter(ByteSize).validate_python(text)
    raise UntestableError(f"{LIMIT_VARIABLE} is '{text}', which is no size; write it as {_DEFAULT_LIMIT}")


class _GoneError(Exception):
    pass


class Cache:
    """Hands out entries, and keeps them in use until it is closed. Closing it enforces the size limit."""

    def __init__(self, announce: Callable[[str], object] = lambda _: None) -> None:
        self.announce = announce
        self._in_use = contextlib.ExitStack()
        self._made: list[Path] = []
        self._limit = size_limit()

    def entry(self, kind: str, key: str, make: Callable[[Path], object] = lambda _: None) -> Path:
        """The folder for `key`. If there is none yet, `make` fills an empty one."""
        path = cache_root() / kind / key
        partial = path.with_name(key + _PARTIAL)
        try:
            _lock_path(path, "use").parent.mkdir(parents=True, exist_ok=True)
            # filelock has no shared lock, and the node's bootstrap takes this one with flock too.
            fcntl.flock(self._in_use.enter_context(_lock_path(path, "use").open("w")), fcntl.LOCK_SH)
            with writing(path):
                if not path.exists():
                    shutil.rmtree(partial, ignore_errors=True)
                    partial.mkdir()
                    try:
                        make(partial)
                        self._made.append(partial.rename(path))
                    finally:
                        shutil.rmtree(partial, ignore_errors=True)
            os.utime(path)
        except OSError as error:
            fix = "free some space, or point VREPRO_CACHE at a folder that you can write"
            raise UntestableError(f"cannot fill the cache at {path}: {error}; {fix}") from error
        return path

    def existing(self, kind: str, key: str) -> Path | None:
        """As `entry`, but None if there is no such entry."""

        def refuse(_: Path) -> None:
            raise _GoneError

        with contextlib.suppress(_GoneError):
            return self.entry(kind, key, refuse)
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # An error while evicting must not fail a run that has finished.
        with self._in_use, contextlib.suppress(OSError):
            if self._made:
                _keep_within(self._limit, self._made)


@dataclass(frozen=True)
class Pruned:
    path: Path
    size: int
    in_use: bool = False


def _files(folder: Path) -> Iterator[os.stat_result]:
    for here, _, names in os.walk(folder):
        for name in (".", *names):
            with contextlib.suppress(FileNotFoundError):
                yield os.lstat(f"{here}/{name}")


def _entries() -> Iterator[tuple[Path, float, int]]:
    """Each entry, its last use and its bytes, newest first. A shared file counts for its newest holder."""
    used: dict[Path, float] = {}
    for path in (path for kind in KINDS for path in (cache_root() / kind).glob("[!.]*")):
        with contextlib.suppress(FileNotFoundError):
            used[path] = 0 if path.suffix == _PARTIAL else path.stat().st_mtime
    seen: set[int] = set()
    for path in sorted(used, key=used.__getitem__, reverse=True):
        sizes = {file.st_ino: file.st_blocks * 512 for file in _files(path) if file.st_ino not in seen}
        seen.update(sizes)
        yield path, used[path], sum(sizes.values())


def _remove(path: Path, size: int, *, dry_run: bool = False) -> Pruned:
    try:
        with FileLock(_lock_path(path, "use"), blocking=False), contextlib.suppress(FileNotFoundError):
            if not dry_run:
                doomed = path if path.suffix == _PARTIAL else path.with_name(path.name + _PARTIAL)
                if doomed != path:
                    shutil.rmtree(doomed, ignore_errors=True)
                    path.rename(doomed)  # first, so that an interrupt leaves no half entry
                shutil.rmtree(doomed)
    except Timeout:
        return Pruned(path, 0, in_use=True)
    return Pruned(path, size)


def prune(unused_days: float, *, dry_run: bool = False) -> Iterator[Pruned]:
    """Remove the entries unused for that long, and all half-made ones, unless a run holds them."""
    for path, used, size in list(_entries()):
        if time.time() - used >= unused_days * _DAY:
            yield _remove(path, size, dry_run=dry_run)


def _keep_within(limit: int, made: list[Path]) -> None:
    """Evicts the entries that were used longest ago.

    Measuring the cache takes seconds, so new entries are added to a tally. It is measured again once a day,
    since JIT caches grow after they are made.
    """
    tally = cache_root() / ".size"
    with writing(tally):
        measured_at, total = map(int, tally.read_text().split()) if tally.exists() else (0, 0)
        total += sum(file.st_blocks * 512 for path in made for file in _files(path))
        if total > limit or time.time() - measured_at > _DAY:
            entries = list(_entries())
            measured_at, total = int(time.time()), sum(size for *_, size in entries)
            allowed = limit * _SHARE_KEPT if total > limit else limit
            while entries and total > allowed:
                path, _, size = entries.pop()
                total -= _remove(path, size).size
        (written := tally.with_suffix(_PARTIAL)).write_text(f"{measured_at} {total}")
        written.replace(tally)
