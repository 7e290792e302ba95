"""The cache of environments, trees and models: one folder an entry, named by its content.

An entry is made under another name and renamed when whole, so an interrupt leaves nothing that looks ready.
Users hold a shared lock on it, which keeps `vrepro clean` away; the kernel drops the locks of the dead.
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

from vrepro.errors import UntestableError
from vrepro.paths import cache_root

KINDS = ("trees", "environments", "repositories", "models", "jit", "node")
_PARTIAL = ".partial"


def _lock_path(path: Path, purpose: str) -> Path:
    return path.parent / ".locks" / f"{path.name.removesuffix(_PARTIAL)}.{purpose}"


def writing(path: Path) -> FileLock:
    """Be the only one who changes an entry."""
    return FileLock(_lock_path(path, "write"))


class Cache:
    """Hands out entries, and keeps them in use until it is closed."""

    def __init__(self, announce: Callable[[str], object] = lambda _: None) -> None:
        self.announce = announce
        self._in_use = contextlib.ExitStack()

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
                        partial.rename(path)
                    finally:
                        shutil.rmtree(partial, ignore_errors=True)
            os.utime(path)
        except OSError as error:
            fix = "free some space, or point VREPRO_CACHE at a folder that you can write"
            raise UntestableError(f"cannot fill the cache at {path}: {error}; {fix}") from error
        return path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._in_use.close()


@dataclass(frozen=True)
class Pruned:
    path: Path
    size: int
    in_use: bool = False


def prune(unused_days: float, *, dry_run: bool = False) -> Iterator[Pruned]:
    """Remove the entries unused for that long, and all half-made ones, unless a run holds them."""
    for path in (path for kind in KINDS for path in sorted((cache_root() / kind).glob("[!.]*"))):
        try:
            if path.suffix != _PARTIAL and time.time() - path.stat().st_mtime < unused_days * 86400:
                continue
            with FileLock(_lock_path(path, "use"), blocking=False):
                size = sum(file.lstat().st_size for file in path.rglob("*"))
                if not dry_run:
                    doomed = path if path.suffix == _PARTIAL else path.with_name(path.name + _PARTIAL)
                    if doomed != path:
                        shutil.rmtree(doomed, ignore_errors=True)
                        path.rename(doomed)  # first, so that an interrupt leaves no half entry
                    shutil.rmtree(doomed)
            yield Pruned(path, size)
        except Timeout:
            yield Pruned(path, 0, in_use=True)
        except FileNotFoundError:
            continue
