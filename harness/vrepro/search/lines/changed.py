"""The lines of code that an edit of a file changes, and how to tell from a run's record that one ran."""

import ast
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import takewhile

from vrepro.node.job.executed import Lines
from vrepro.search.lines.source import Function, Source, is_inert, name_of, own_lines, span


@dataclass(frozen=True)
class Line:
    source: Source
    number: int
    statement: ast.stmt
    function: Function | None
    """None for a line that runs at import."""
    witnesses: frozenset[int]
    """It ran if one of these lines did."""
    successor: frozenset[int] = frozenset()
    """The lines of the next statement, if that must follow it."""
    replaces: int = field(default=0, compare=False)
    """The number of the line that stood in its place before the edit, if there was one."""

    @property
    def file(self) -> str:
        return self.source.file

    def ran_in(self, lines: Lines, *, passed: bool) -> bool:
        """In a run that passed, a statement that nothing followed raised an error, which vLLM swallowed."""
        ran = lines.get(self.file, set())
        return bool(self.witnesses & ran) and not (passed and self.successor and not self.successor & ran)

    def was_entered_in(self, lines: Lines) -> bool:
        """Its function; or its file, if it runs at import."""
        ran = lines.get(self.file, set())
        return bool(_body_of(self.function) & ran if self.function else ran)


def _body_of(function: Function) -> frozenset[int]:
    """Empty for a stub, which is never meant to run."""
    body = [statement for statement in function.body if not is_inert(statement)]
    if len(body) == 1 and isinstance(body[0], ast.Raise):
        return frozenset()
    return frozenset(line for statement in body for line in span(statement))


def _is_code(text: str) -> bool:
    return text.strip()[:1] not in ("", "#")


def line_at(source: Source, number: int, *, at_definition: bool = False) -> Line | None:
    """None for a line that no run could show. A `def` counts as its body, unless `at_definition`."""
    statement = source.statements.get(number)
    if statement and number not in own_lines(statement) and number not in source.with_bytecode:
        later = map(source.statements.__getitem__, range(number, span(statement).stop))
        statement = next((one for one in later if one is not statement), None)  # It is an `else:`.
    if not statement or is_inert(statement):
        return None
    if any(wanted and name_of(test) == "TYPE_CHECKING" for test, wanted in source.guards(statement)):
        return None
    if isinstance(statement, Function) and not at_definition and (body := _body_of(statement)):
        return Line(source, number, statement, statement, body)
    own = frozenset(source.with_bytecode.intersection(own_lines(statement)))
    witnesses = frozenset([number]) if number in source.with_bytecode else own
    is_simple = own_lines(statement) == span(statement)
    following = source.neighbours(statement)[1] if is_simple else []
    successor = frozenset(source.with_bytecode.intersection(span(following[0]) if following else ()))
    function = source.function_of(source.parents[statement])
    function = function if function and _body_of(function) else None
    return Line(source, number, statement, function, witnesses, successor) if witnesses else None


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _beside_deletion(source: Source, lines: list[str], at: int, deleted: str) -> Line | None:
    """What stands for code that was deleted after the first `at` lines: a neighbour in its block."""
    below = next((number for number in range(at + 1, len(lines) + 1) if _is_code(lines[number - 1])), 0)
    above = next((number for number in range(at, 0, -1) if _is_code(lines[number - 1])), 0)
    is_definition = deleted.lstrip().startswith(("def ", "async def ", "@")) or not _indent(deleted)
    inside = source.statements.get(below)
    if below and (_indent(lines[below - 1]) >= _indent(deleted) or (inside and above in own_lines(inside))):
        candidates = [below, above]
    else:
        last = source.statements.get(above)
        outer = (one for one in source.around(last) if isinstance(one, ast.stmt)) if last else ()
        candidates = [one.lineno for one in outer if one.col_offset <= _indent(deleted)]
    found = (line_at(source, number, at_definition=is_definition) for number in candidates)
    return next(filter(None, found), None)


def _without_docstrings(source: Source) -> str:
    tree = Source(source.file, source.text).tree
    for node in ast.walk(tree):
        if isinstance(node, Function | ast.ClassDef | ast.Module):
            node.body = [statement for statement in node.body if not is_inert(statement)]
    return ast.dump(tree)


def _equal_at_start(old: list[str], new: list[str]) -> int:
    return len(list(takewhile(bool, map(str.__eq__, old, new))))


def changed_lines(file: str, before: str, after: str) -> list[Line]:
    """Empty if only comments, docstrings and layout changed. Raises SyntaxError for `after`."""
    source = Source(file, after)
    with contextlib.suppress(SyntaxError):
        if not source.with_bytecode or _without_docstrings(Source(file, before)) == _without_docstrings(
            source
        ):
            return []
    old, new = before.split("\n"), after.split("\n")
    start = _equal_at_start(old, new)
    end = _equal_at_start(old[start:][::-1], new[start:][::-1])
    matcher = SequenceMatcher(None, old[start : len(old) - end], new[start : len(new) - end])
    found: list[Line] = []
    for kind, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        if kind == "equal":
            continue
        numbers = range(start + new_start + 1, start + new_stop + 1)
        added = [line_at(source, number) for number in numbers if _is_code(new[number - 1])]
        deleted = next(filter(_is_code, old[start + old_start : start + old_stop]), None)
        if deleted and not any(added) and not _is_in_docstring(source, start + new_start):
            added = [_beside_deletion(source, new, start + new_start, deleted)]
        olds = [start + at + 1 for at in range(old_start, old_stop) if _is_code(old[start + at])] or [0]
        for at, line in enumerate(filter(None, added)):
            found.append(replace(line, replaces=olds[min(at, len(olds) - 1)]))
    # Code changed, so at least the import must be seen to work.
    first = (line_at(source, one.lineno, at_definition=True) for one in source.tree.body)
    lines = found or list(filter(None, first))[:1]
    return sorted({line.number: line for line in lines}.values(), key=lambda line: line.number)


def _is_in_docstring(source: Source, above: int) -> bool:
    statement = source.statements.get(above + 1)
    return bool(statement and is_inert(statement) and not isinstance(statement, ast.Pass))


def by_file(lines: Iterable[Line]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for line in lines:
        found.setdefault(line.file, []).append(line.number)
    return found


def lines_of_all(texts: Mapping[str, tuple[str, str]], errors: list[SyntaxError]) -> Iterator[Line]:
    """`texts` holds each file before and after. A file that is no valid Python adds to `errors`."""
    for file, (before, after) in texts.items():
        try:
            yield from changed_lines(file, before, after)
        except SyntaxError as error:
            error.filename = file
            errors.append(error)
