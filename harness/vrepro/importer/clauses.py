"""Cut a report into clauses, and tell which speak of the set-up that fails, and which of one that works.

Lists, tables and headings with a value become clauses too. A heading or a line that ends in a colon passes
its role on to what follows.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from vrepro.importer.page import FENCE, code_lines

_MOST_LINES, _LONGEST_LINE, _MOST_ROWS = 3000, 2000, 100
_MOST_PROSE = 100_000  # characters, which is more than GitHub takes in one post


class Role(Enum):
    FAILING = "the set-up that fails"
    WORKING = "a set-up that works"
    ASIDE = "something tried, proposed or asked"


@dataclass(frozen=True)
class Clause:
    line: int
    text: str
    role: Role
    group: int
    """Clauses of one group describe one set-up: a fenced block, a table's row or column, or one clause."""
    is_code: bool = False
    is_title: bool = False
    has_verdict: bool = False
    """It says itself how things went."""


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w-])(?:{pattern})(?![\w-])", re.IGNORECASE)


_NOT = (
    r"(?:\w+n['’]t|not|no longer|never|nothing|neither|cannot|no|without|stop\w*|unable to|no way to"
    r"|fail\w* to)"
)
_TROUBLE = (
    r"crash\w*|fail\w*|hang\w*|hung|die[sd]?|error\w*|abort\w*|segfault\w*|fault\w*|br(?:eak|oke)\w*|OOMs?"
    r"|NaNs?|degenerat\w+|nonsense|stuck|deadlock\w*|slow\w*|regress\w+"
    r"|garb\w+|gibberish|wrong|corrupt\w*|reproduc\w+|happens?|occurs?|trigger\w*|raises?|throws?|stall\w*|bad"
)
_HEALTH = (
    r"works?(?! on (?:a|it|this)\b)|worked|working(?! (?:on|dir\w*|set|tree))|fine"
    r"|good(?! (?!with|on|at|in|for)\w)|ok|okay|healthy|succe\w+"
    r"|pass(?:es|ed|ing)?(?! [`'\"-]| (?:the|an?|in|it|to)\b)|(?<!a )(?<!the )fix(?:es)?|helps|helped"
    r"|(?<!a )fixed(?! (?:at|to|size|seed|length))|work-?arounds?|work(?:s|ed)? around"
    r"|downgrad\w+|roll\w* back"
    r"|clean(?:ly)?(?! (?:install|build|v?env|checkout|container))|stable(?! (?:release|version|image))"
    r"|(?:avoid|prevent)\w*(?= (?:it|this|that|the|by|crash|hang)|\W*$)"
    r"|disappear\w*|vanish\w*|eliminat\w+|(?:re)?solve[sd]?|mitigat\w+|unaffected|gone"
    r"|(?:go(?:es)?|went) away|correct(?:ly)?|normally|as expected|restores?|cures?"
    r"|(?:remove|stop)s (?:it|the \w+)"
)
# The first that matches gives a clause its role.
_VERDICTS = [
    (role, _words(pattern))
    for role, pattern in (
        (
            Role.ASIDE,
            rf"{_NOT} (?:\w+ )?(?:help\w*|matter|change\w*|fix\w*|difference|effect|tried|tested|avoid\w*)"
            r"|with (?:or|and) without|regardless|irrespective|(?:also|even) (?:tried|tested|with)"
            rf"|also (?:{_TROUBLE}|see\w*|affect\w*)|tried(?! (?:to|\w+ing (?:it|the|this)|running|serving))"
            r"|(?:different|another) (?:error|failure|crash)|ruled? out",
        ),
        (
            Role.FAILING,
            rf"{_NOT} (?:\w+ ){{0,2}}(?:{_HEALTH})|used to work|work(?:s|ed) (?:until|for \w+ \w+s\b)",
        ),
        (Role.WORKING, rf"{_NOT} (?:\w+ )?(?:{_TROUBLE}|issues?|problems?|affected)"),
        (
            Role.ASIDE,
            r"maybe|perhaps|might|(?:would|could)(?! like| not)|suggest\w*|propos\w+|recommend\w*|consider\w*"
            r"|(?:on|off|enabled|disabled) by default|against|compared|versus"
            r"|e\.g\.?|defaults? (?:is|of|to)|should (?:set|use|pass|try|enable|disable)",
        ),
        (Role.WORKING, rf"(?<!I )(?<!we )(?:{_HEALTH})"),
        (Role.FAILING, _TROUBLE),
    )
]
# "It starts fine" and "short prompts work" tell how far the failing set-up gets.
_PART_OF_THE_WAY = _words(
    r"(?:short\w*|small\w*|first|single|other|text-only|most|some) (?:\w+ )?(?:prompts?|requests?|inputs?)"
    r"|at first|initially|(?:weights|model) load\w*"
)
_THEN_FAILS = re.compile(
    r"(?i)\b(?:start|boot|load|come|run)\w* (?:\w+ )?(?:fine|ok|normally|correctly|cleanly|succe)"
    rf".{{0,200}}\b(then|but|until)\b.{{0,200}}?(?:{_TROUBLE})"
)
_MARKS = {Role.WORKING: "✅✔✓🟢", Role.FAILING: "❌✗✘🔴💥"}
_SECTIONS = [
    (Role.WORKING, _words(r"work-?arounds?|mitigations?|what works|working|known good|last good")),
    (
        Role.ASIDE,
        _words(
            r"expected|related|propos\w+|suggest\w+|(?:possible|potential) \w+|tried|ruled out"
            r"|before submitting|root cause|analysis|fix|alternatives?|references?|questions?"
        ),
    ),
]
_HEADING = re.compile(r" {0,3}#{1,6} +(.*)| {0,3}\*\*([^*]{1,60}?):?\*\*:?\s*$")
_ITEM = re.compile(r"\s*(?:> *)*(?:[-*+]|\d+[.)]) +")
_SPAN = re.compile(r"`[^`]{1,1000}`|\{[^{}]{0,500}\}")
_SENTENCE_END = re.compile(r"(?<!e\.g)(?<!i\.e)(?<!vs)[.!?;](?: +|$)")
_CONTRAST = re.compile(r"(?i),? +(?:but|whereas|while|although|though|however|yet|unless),? +")
_JOINT = re.compile(r"(?i)(,(?!\d) +(?:and |so |which )?| +and +| +(?:->|→|=>|—|–|--?) +|: +)")
_ASIDE_IN_BRACKETS = re.compile(r" \(([^()]{3,300})\)")
_CONDITION = re.compile(r"(?i)\W*(?:with|without|when|if|after|once|on|at|under|as|by|only|\w+ing)\b")
_NO_SENTENCE = re.compile(
    r"pid=\d|\b(?:INFO|WARNING|ERROR|DEBUG)\b[ :\d]|^\W*[\w.]*(?:Error|Exception): |^\s*File \"|^Traceback"
    r"|^\s*- \[[ xX]\] "
)
_BUILDS_VLLM = re.compile(r"setup\.py|pip3? (?:install|wheel)|docker build")
_EXPERIMENTS = _words(r"hypothes[ie]s|experiments?|attempts?|tried")


def _verdict(text: str) -> Role | None:
    """`text` has its code spans hidden."""
    marked = (role for role, marks in _MARKS.items() if any(mark in text for mark in marks))
    role = next(marked, None) or next((role for role, words in _VERDICTS if words.search(text)), None)
    return None if role is Role.WORKING and _PART_OF_THE_WAY.search(text) else role


def _pieces(pattern: re.Pattern[str], hidden: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    for cut in pattern.finditer(hidden, start, end):
        yield start, cut.start()
        start = cut.end()
    yield start, end


def _by_verdict(hidden: str, start: int, end: int) -> Iterator[tuple[int, int, Role | None]]:
    """A piece with no verdict goes with the one before it; a condition, with the verdict that follows it."""
    pieces = list(_pieces(_JOINT, hidden, start, end))
    roles = [_verdict(hidden[first:last]) for first, last in pieces]
    run_start, run_role, waiting = start, None, None
    for (first, last), role in zip(pieces, roles, strict=True):
        if role is None:
            is_short = run_role is None and first == start and len(hidden[first:last].split()) <= 3
            if waiting is None and (is_short or _CONDITION.match(hidden, first, last)):
                waiting = first
            continue
        cut = first if waiting is None else waiting
        if cut > run_start:
            yield run_start, cut, run_role
        run_start, run_role, waiting = cut, role, None
    yield run_start, end, run_role


def judged(text: str) -> Iterator[tuple[str, Role | None]]:
    """The clauses of some sentences. The role is None where a clause does not say how things went."""
    hidden = _SPAN.sub(lambda span: "`" * len(span[0]), text)
    for bracket in _ASIDE_IN_BRACKETS.finditer(hidden):
        if role := _verdict(bracket[1]):
            yield text[bracket.start(1) : bracket.end(1)], role
            blank = " " * len(bracket[0])
            text, hidden = (one[: bracket.start()] + blank + one[bracket.end() :] for one in (text, hidden))
    for start, end in _pieces(_SENTENCE_END, hidden, 0, len(hidden)):
        if (later := _THEN_FAILS.search(hidden, start, end)) and " with" not in hidden[later.start(1) : end]:
            yield text[start:end], Role.FAILING
            continue
        is_question = hidden[end : end + 1] == "?"
        for side in _pieces(_CONTRAST, hidden, start, end):
            usual = Role.WORKING if hidden.endswith("unless ", 0, side[0]) else None
            for first, last, role in _by_verdict(hidden, *side):
                if text[first:last].strip():
                    yield text[first:last], Role.ASIDE if is_question else usual or role


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().strip("|").split("|")]


def _cell_verdict(cell: str) -> Role | None:
    return _verdict(_SPAN.sub("`", cell))


def _is_prose(line: str) -> bool:
    """Of a line that starts as a command does: "VLLM_A=0 fixes it", or "vllm 0.30.0 at TP8"."""
    if re.match(r"[-*\d.\s]*`[^`]*`\.?$|vllm v?\d", line):
        return True
    return not re.search(r"""[$"'\\|;#]| serve |^\s+-""", line) and bool(_verdict(line))


class _Reader:
    def __init__(self, lines: list[str]) -> None:
        self._lines = [line[:_LONGEST_LINE].rstrip() for line in lines[:_MOST_LINES]]
        self._shell = {number for number in code_lines(self._lines) if not _is_prose(self._lines[number - 1])}
        is_markdown = any(FENCE.match(line) or re.match(r"#{2,4} \w", line) for line in self._lines)
        self._has_headings = is_markdown or not self._shell  # In a bare script, `#` starts a comment.
        self._section = self._lead_in = Role.FAILING
        self._heading = ""
        self.clauses: list[Clause] = []

    def _add(self, index: int, text: str, role: Role, group: int | None = None, **marks: bool) -> None:
        group = len(self.clauses) if group is None else group
        role = Role.ASIDE if role is Role.FAILING and _BUILDS_VLLM.search(text) else role
        self.clauses.append(Clause(index + 1, text.strip(), role, group, **marks))

    def read(self) -> None:
        index = prose = 0
        while index < len(self._lines) and prose < _MOST_PROSE:
            line, before = self._lines[index], len(self.clauses)
            if not line.strip():
                index += 1
            elif FENCE.match(line):
                index = self._fence(index)
            elif index + 1 in self._shell:
                self._add(index, line, Role.FAILING, -1, is_code=True)
                index += 1
            elif line.lstrip().startswith("|"):
                index = self._table(index)
            elif heading := _HEADING.match(line):
                self._start_section(index, heading[1] or heading[2] or "")
                index += 1
            else:
                index = self._paragraph(index)
            prose += sum(len(one.text) for one in self.clauses[before:] if not one.is_code)

    def _start_section(self, index: int, heading: str) -> None:
        stands_alone = index == 0 and self._lines[1:2] == [""]
        if not (self._has_headings or stands_alone) and self._lines[index].lstrip().startswith("#"):
            return
        is_title = not self.clauses and len(heading.split()) > 2
        named = (role for role, words in _SECTIONS if words.search(heading))
        self._section = Role.FAILING if is_title or len(heading.split()) > 5 else next(named, Role.FAILING)
        self._lead_in, self._heading = self._section, "" if is_title else heading
        for text, role in judged(heading):
            self._add(index, text, role or self._section, is_title=is_title, has_verdict=bool(role))

    def _labelled(self, text: str) -> str:
        """A short value under a heading of its own reads as `heading: value`."""
        heading, self._heading = self._heading, ""
        return f"{heading}: {text}" if heading and len(text.split()) <= 4 else text

    def _fence(self, start: int) -> int:
        ends = (at for at in range(start + 1, len(self._lines)) if FENCE.match(self._lines[at]))
        end, role, group = next(ends, len(self._lines)), self._lead_in, len(self.clauses)
        for index in range(start + 1, end):
            line = self._lines[index]
            if comment := re.match(r"\s*#+ (.*)", line):  # such as "# this one works"
                said = _cell_verdict(comment[1]) if len(comment[1].split()) <= 8 else None
                role, group = (said, len(self.clauses)) if said else (role, group)
            elif line.strip() and not _NO_SENTENCE.search(line):
                self._add(
                    index, self._labelled(line) if end == start + 2 else line, role, group, is_code=True
                )
        self._lead_in, self._heading = self._section, ""
        return end + 1

    def _table(self, start: int) -> int:
        ends = (at for at in range(start, len(self._lines)) if not self._lines[at].lstrip().startswith("|"))
        end = min(next(ends, len(self._lines)), start + _MOST_ROWS)
        rows = {at: _cells(self._lines[at]) for at in range(start, end) if self._lines[at].strip("|-: ")}
        header = rows.get(start, [])
        columns = list(map(_cell_verdict, header))
        has_experiments = any(map(_EXPERIMENTS.search, header))
        by_column = any(columns[1:]) and any(role is Role.WORKING for role in columns)
        first_group, has_failed = len(self.clauses) + _MOST_LINES**2, False
        for index, cells in rows.items():
            outcomes = (
                [] if by_column or index == start else list(filter(None, map(_cell_verdict, cells[1:])))
            )
            if by_column:
                for at, (cell, role) in enumerate(zip(cells[1:], columns[1:], strict=False)):
                    self._add(index, f"{cells[0]}: {cell}", role or self._lead_in, first_group + at)
            elif len(cells) == 2 and not (outcomes and len(cells[1].split()) <= 3):
                for text, role in judged(": ".join(cells)):
                    self._add(index, text, role or self._lead_in)
            elif index != start:
                # Of several rows that fail, the first is the set-up.
                role, group = outcomes[-1] if outcomes else self._lead_in, len(self.clauses)
                is_one_more = has_experiments or (outcomes and has_failed)
                role = Role.ASIDE if is_one_more and role is Role.FAILING else role
                has_failed = has_failed or (bool(outcomes) and role is Role.FAILING)
                self._add(index, ": ".join(cells[:2]), role, group)
                for name, cell in zip(header, cells, strict=False):
                    self._add(index, f"{name}: {cell}", role, group)
        self._lead_in, self._heading = self._section, ""
        return end

    def _paragraph(self, start: int) -> int:
        """One sentence may be wrapped over several lines."""
        text, end = self._lines[start], start + 1
        while end < len(self._lines) and text[-1] not in ".:!?" and len(text) < _LONGEST_LINE:
            if not re.match(r" {0,7}(?:[a-z(]|`(?!``))", self._lines[end]) or end + 1 in self._shell:
                break
            if len(self._lines[end - 1]) < 50:  # Short lines are a list without bullets.
                break
            text, end = f"{text} {self._lines[end].strip()}", end + 1
        item = _ITEM.match(text)
        if not item and self.clauses and re.match(r"\t| {4}| +\S*[=(]", text):
            self._add(start, text, self._lead_in, -1, is_code=True)
        elif not _NO_SENTENCE.search(text):
            usual, last = self._lead_in if item else self._section, None
            for clause, last in judged(self._labelled(text[item.end() if item else 0 :].strip())):
                self._add(start, clause, last or usual, has_verdict=bool(last))
            if not item or text.endswith(":"):
                self._lead_in = (last or usual) if text.rstrip("* ").endswith(":") else self._section
        return end


def read_clauses(lines: list[str]) -> list[Clause]:
    reader = _Reader(lines)
    reader.read()
    return reader.clauses
