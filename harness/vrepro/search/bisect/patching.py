"""Which patches apply to which commits, told without a work tree and without writing to the repository."""

import functools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from vrepro.builds.patches import Patch
from vrepro.builds.repositories import file_at
from vrepro.process.tools import ToolError, git
from vrepro.search.bisect.build_range import Revision


def _is_built(path: str) -> bool:
    return not path.startswith(("tests/", "docs/"))


def _applies(clone: Path, commit: str, patch: bytes, paths: Sequence[str]) -> bool:
    literal = [f":(literal){path}" for path in filter(_is_built, paths)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            for path in git(clone, "ls-tree", "-z", "--name-only", commit, "--", *literal).split("\0")[:-1]:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(os.fsencode(file_at(clone, commit, path)))
            options = ("--check", "--exclude=tests/*", "--exclude=docs/*", "--ignore-whitespace")
            git(folder, "apply", *options, "-", stdin=patch)
        except ToolError:
            return False
    return True


@functools.cache
def patch_applies(clone: Path, commit: str, file: str) -> bool:
    patch = Patch.read(Path(file))
    return _applies(clone, commit, patch.text.encode(), patch.paths)


def reverting_patch(clone: Path, change: Revision, onto: str) -> bytes | None:
    """None unless it applies cleanly."""
    reverse = ("diff-tree", "--patch", "--binary", "--no-renames", change.name, f"{change.name}^")
    files = [f":(literal){path}" for path in filter(_is_built, change.files)]
    patch = os.fsencode(git(clone, "-c", "core.quotePath=true", *reverse, "--", *files, exact=True))
    return patch if _applies(clone, onto, patch, change.files) else None
