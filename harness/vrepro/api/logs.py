"""`explain`."""

import io
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from vrepro.diagnose import Facts, Kind, UnreadableLog, diagnose_stream
from vrepro.diagnose.signature import narrowed
from vrepro.errors import InputError


@dataclass
class Explanation(Facts):
    """A log's first cause, and its facts. `kind` is `none` where no cause was found."""

    kind: Kind = "none"
    title: str | None = None
    signature: str | None = None
    ranks: list[int] = field(default_factory=list)
    excerpt: str = ""
    files: list[str] = field(default_factory=list)
    unplaced: list[str] = field(default_factory=list)
    """Where no cause was found, the log's last error lines."""


def explain(log: str | Path | bytes | IO[bytes]) -> Explanation:
    """Names the first cause of a failure in any vLLM log: a path, its bytes, or a binary file."""
    try:
        if isinstance(log, str | Path):
            with Path(log).open("rb") as file:
                return explain(file)
        if isinstance(log, io.TextIOBase):
            raise InputError("the log is open as text; open it with 'rb', or give its path")
        diagnosis = diagnose_stream(io.BytesIO(log) if isinstance(log, bytes) else log)
    except OSError as error:
        raise InputError(f"{str(log)[:200]}: cannot read it: {error.strerror}; give a file") from error
    except UnreadableLog as error:
        raise InputError(f"{getattr(log, 'name', 'the log')}: cannot read it: {error}") from error
    explanation = Explanation(**vars(diagnosis.facts), unplaced=diagnosis.unplaced)
    if not (cause := diagnosis.cause):
        return explanation
    said = {name: value for name, value in vars(cause).items() if name in vars(explanation)}
    said["signature"] = narrowed(cause.signature, cause.statements)
    return replace(explanation, **said)
