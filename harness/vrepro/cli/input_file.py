"""A command's input: a file, or standard input."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from vrepro.errors import InputError


@contextmanager
def opened(name: str) -> Iterator[IO[bytes]]:
    """`-` is standard input. A failure to open or read it becomes an InputError."""
    try:
        if name == "-":
            yield sys.stdin.buffer
        else:
            with Path(name).open("rb") as file:
                yield file
    except OSError as error:
        raise InputError(
            f"{name}: cannot read it: {error.strerror}; give a file, or '-' for standard input"
        ) from error
