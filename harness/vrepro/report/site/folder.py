"""The site's folder: what is in it, what is still fresh, and what has to go."""

import contextlib
import json
import os
import shutil
from pathlib import Path

_STAMPS_FILE = ".stamps.json"
_FOLDERS = ("runs", "scenarios", "searches")


class SiteFolder:
    """Names are paths inside it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._before: dict[str, str] = {}
        self._stamps: dict[str, str] = {}
        for name in _FOLDERS:
            (path / name).mkdir(parents=True, exist_ok=True)
        self._present = {f"{name}/{entry.name}" for name in _FOLDERS for entry in os.scandir(path / name)}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._before = dict(json.loads((path / _STAMPS_FILE).read_bytes()))

    def keep(self, name: str, stamp: str = "") -> bool:
        """Marks `name` as part of the site. True if it is there, and was last written with this stamp."""
        self._stamps[name] = stamp
        return name in self._present and self._before.get(name) == stamp

    def write(self, name: str, text: str) -> None:
        """A reader finds the old file or the new one."""
        self._stamps.setdefault(name, "")
        unfinished = self.path / ".unfinished"
        unfinished.write_text(text, encoding="utf-8", errors="replace")
        (self.path / name).parent.mkdir(exist_ok=True)
        unfinished.rename(self.path / name)

    def finish(self) -> None:
        for name in self._present - self._stamps.keys():
            shutil.rmtree(self.path / name, ignore_errors=True)
            (self.path / name).unlink(missing_ok=True)
        self.write(_STAMPS_FILE, json.dumps(self._stamps))
