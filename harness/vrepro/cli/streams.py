"""Standard output and error that outlive their readers, so that the exit code stays the verdict's."""

import io
import os
import sys
from typing import Any, TextIO


class _Sink(io.FileIO):
    """Drops what cannot be written."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:  # The reader has seen enough, as `head` does.
            pass
        except OSError as error:
            self.error = error
        return len(data)


def _guarded(stream: TextIO | None) -> tuple[TextIO, _Sink]:
    """Python has None for a stream that was closed, as by `>&-`."""
    sink = _Sink(stream.fileno(), "w", closefd=False) if stream else _Sink(os.devnull, "w")
    encoding = stream.encoding if stream else None
    text = io.TextIOWrapper(io.BufferedWriter(sink), encoding, "backslashreplace", line_buffering=True)
    return text, sink


class Streams:
    def __init__(self) -> None:
        sys.stdout, self._output = _guarded(sys.stdout)
        sys.stderr, _ = _guarded(sys.stderr)

    def output_error(self) -> OSError | None:
        sys.stdout.flush()
        return self._output.error
