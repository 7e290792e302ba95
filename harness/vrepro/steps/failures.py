"""How a step says that the build failed."""

import re
import signal
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from vrepro.diagnose import Cause
from vrepro.diagnose.tracebacks import Frame

_LONGEST_STATEMENT = 30


def _whole_statement(frame: Frame) -> Frame:
    """A traceback quotes one line, which may be `assert (`, or stand twice in its function."""
    try:
        lines = [line.strip() for line in Path(frame.file).read_text(errors="replace").split("\n")]
    except (OSError, ValueError):  # It lies inside a container.
        return frame
    if lines[frame.line - 1 : frame.line] != [frame.source]:
        return frame

    def statement(at: int) -> str:
        text = ""
        for line in lines[at : at + _LONGEST_STATEMENT]:
            text += re.sub(r"(^|\s+)#.*", "", line)
            if sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")):
                break
        return text

    start = re.compile(rf"(async )?def {re.escape(frame.function)}\b")
    above = takewhile(lambda at: not start.match(lines[at]), reversed(range(frame.line - 1)))
    own = statement(frame.line - 1)
    repeats = sum(statement(at) == own for at in above)
    source = frame.source if own.startswith("raise ") else own  # The rest of a raise is its message.
    return frame._replace(source=f"{source} ({repeats})" if repeats else source)


class FailedError(Exception):
    def __init__(self, cause: Cause, *others: Cause) -> None:
        """`others` are those of further tests."""
        super().__init__(cause.title)
        self.cause, *self.others = (
            replace(one, frames=tuple(map(_whole_statement, one.frames))) for one in (cause, *others)
        )


def ending(exit_code: int) -> str:
    """Completes "the script ..."."""
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    names = {known.value: known.name for known in signal.Signals}
    return f"was ended by {names.get(-exit_code, f'signal {-exit_code}')}"
