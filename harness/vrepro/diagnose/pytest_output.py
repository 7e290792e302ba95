"""pytest's own way to print a failure, which holds no Python traceback."""

import re

from vrepro.diagnose.tracebacks import Raised, Traceback

_SECTION = re.compile(r"=+ (?:FAILURES|ERRORS) =+$")
_HEADING = re.compile(r"_+ (?:ERROR (?:at \w+ of|collecting) )?([\w./:-]{1,300})(?:\[.*\])? _+$")
_EXCEPTION = r"(?:(?P<name>(?:\w+\.)*[A-Z]\w*)(?:: (?P<message>.*)|(?<=Error)$)|(?P<assertion>assert .*))"
# The prefixes take off an "E" that stands three spaces before its text.
_ERROR_LINE = re.compile(rf"(?:E +|(?=[\w.]*(?:Error|Exception|Failed)\b|assert )){_EXCEPTION}")
_PLACE = re.compile(r"(\S{1,400}\.py):(\d+):(?: in (\S+)| \w+|)$")
_TEST = r"(?P<file>\S{1,300}\.py)::(?P<test>[\w:]{1,200})(?:\[.{0,400}?\])?"
_SUMMARY = re.compile(rf"(?:FAILED|ERROR) {_TEST}(?: - {_EXCEPTION}|$| )")
_NOT_COLLECTED = re.compile(rf"ERROR (?P<file>\S{{1,300}}\.py)(?P<test>) - {_EXCEPTION}")
_PROGRESS = re.compile(rf"{_TEST} (?:FAILED|ERROR)\b")
_MOST_FRAMES = 100


class PytestOutput:
    """Keeps the first failed test: from its section if there is one, else from the summary."""

    def __init__(self) -> None:
        self.in_section = False
        self.detailed: Traceback | None = None
        self.listed: Traceback | None = None
        self._test = ""
        self._margin = 0
        self._stack: list[str] = []

    def read(self, text: str, line: int) -> None:
        if not self.in_section:
            self._margin = len(text) - len(text.lstrip(" "))
        text = text[self._margin :]
        if self.in_section:
            self._read_section(text, line)
        elif text[:1] == "=" and not self._test:
            self.in_section = bool(_SECTION.match(text))
        elif text[:1] == "_" and not self._test and (heading := _HEADING.match(text)) and "test" in text:
            self.in_section, self._test = True, heading[1]
        is_listed = "::" in text or text.startswith("ERROR ")
        if is_listed and not (self.listed and self.listed.chain[0].name != "Failed"):
            self._read_list(text, line)

    def _read_section(self, text: str, line: int) -> None:
        if heading := _HEADING.match(text) if "_ _ " not in text else None:
            self.in_section, self._test = not self._test, self._test or heading[1]
        elif text.startswith(("Traceback (", "===", "--- Captured", "------")):
            self.in_section = False
        elif place := _PLACE.match(text):
            self._stack[_MOST_FRAMES:] = []
            function = place[3] or self._test.rpartition(".py")[2].rpartition(".")[2] or "<module>"
            self._stack.append(f'  File "{place[1]}", line {place[2]}, in {function}')
            self.in_section = not self.detailed
        elif not self.detailed and (error := _ERROR_LINE.match(text)):
            self.detailed = _traceback(error, self._stack, line)

    def _read_list(self, text: str, line: int) -> None:
        found = _SUMMARY.match(text) or _PROGRESS.match(text) or _NOT_COLLECTED.match(text)
        if found and (not self.listed or " - " in found[0]):
            frame = f'  File "{found["file"]}", line 0, in {found["test"].rpartition(":")[2] or "<module>"}'
            self.listed = _traceback(found, [frame], line)


def _traceback(found: re.Match[str], stack: list[str], line: int) -> Traceback:
    said = found.groupdict()
    name = said.get("name") or ("AssertionError" if said.get("assertion") else "Failed")
    message = said.get("message") or said.get("assertion") or ""
    message = message or ("the log does not say why" if name == "Failed" else "")
    return Traceback(b"", b"", "", line, chain=[Raised("", stack, name, [message[:2000]])])
