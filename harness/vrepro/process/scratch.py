"""Temporary folders with room for Unix sockets, whose paths must fit in 107 bytes."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vrepro.errors import UntestableError
from vrepro.process.tree import ProcessTree

# The longest TMPDIR, in bytes, that can hold a folder of ours with that program's sockets in it.
LONGEST_FOR_RAY = 15
LONGEST_FOR_VLLM = 50


def temp_root(longest: int) -> str:
    root = tempfile.gettempdir()
    return root if len(os.fsencode(root)) <= longest else "/tmp"


def short_temp_folder(longest_root: int) -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="vrepro-", dir=temp_root(longest_root)))
    except OSError as error:
        raise UntestableError(f"cannot make a temporary folder ({error}); free some space") from error


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A run's temporary folder, which even SIGKILL does not leave behind."""
    folder = short_temp_folder(LONGEST_FOR_VLLM)
    with ProcessTree(["sleep", "infinity"], lambda _: None, removes=folder):
        yield folder
