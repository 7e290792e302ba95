"""Error lines, kept for a log in which no cause is found: such a log is not called healthy."""

import re

from vrepro.diagnose.line_patterns import is_quoted
from vrepro.diagnose.severity import announces_death
from vrepro.diagnose.tracebacks import FRAME

_ALARMING = re.compile(
    r"(?:Error|Exception)\b(?![(_])|\b(?:ERROR|FATAL|FAILED)\b|\b(?:error|[Ff]atal)(?: ?:|\])"
    r"|^Traceback \(|\b[Ff]ailed (?:to|with)\b|^=+ [1-9]\d* failed\b|^\[[EF]\d{3,4} "
)
_WARNS = re.compile(r"\bWARN|Warning\b")
_SHAPE = str.maketrans("", "", "0123456789")
_MOST_LINES = 5


class ErrorLines:
    def __init__(self) -> None:
        self.death = ""  # vLLM's announcement of one, whose traceback may have been cut off
        self.last_frame = ""
        self._lines: dict[str, str] = {}

    def read(self, level: str, text: str) -> None:
        text = text[:300]
        if text[:1] in ("", " "):
            if self.death and (frame := FRAME.match(text)):
                self.last_frame = frame[2] or ""
        elif announces_death(text):
            self.death = text
        elif level or ((word := _ALARMING.search(text)) and not _is_harmless(text[: word.start()])):
            key = text.translate(_SHAPE)
            self._lines.pop(key, None)
            self._lines[key] = text
            if len(self._lines) > _MOST_LINES:
                del self._lines[next(iter(self._lines))]

    def last(self) -> list[str]:
        return list(self._lines.values())


def _is_harmless(before: str) -> bool:
    return is_quoted(before) or bool(_WARNS.search(before))
