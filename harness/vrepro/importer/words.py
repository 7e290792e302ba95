"""Expand a shell word as bash would, as far as that is possible without running anything."""

import ast
import codecs
import operator
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from vrepro.errors import InputError
from vrepro.importer.repair import PLACEHOLDER

LONGEST_VALUE = 100_000


class Word(NamedTuple):
    text: str
    unknown: tuple[str, ...] = ()  # why its value cannot be told from the paste
    defaulted: bool = False  # it came from ${NAME:-default}
    is_conditional: bool = False  # it is unknown because a condition is


Variables = Mapping[str, list[Word]]  # a plain variable is an array of one

_PART = re.compile(
    r"""\\(?P<escaped>.)|\$\(\((?P<arithmetic>(?:[^()]|\([^()]*\))*)\)\)
       |(?P<command>\$\((?:[^()]|\([^()]*\))*\)?|`[^`]*`)
       |\$\{(?P<braced>(?:[^{}]|\{[^{}]*\})*)\}|\$(?P<name>[A-Za-z_]\w*|[\d@*!?$#])
       |(?P<quote>\$'|['"])|(?P<text>[^\\$`'"]+|.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_SEQ = re.compile(r"\$\(seq (?:-s ?['\"]?([, ])['\"]? +)?([^()]{1,100})\)")
_MOST_NUMBERS = 4096
_ANSI_BODY = re.compile(r"(?:\\.|[^\\'])*", re.DOTALL)
_ANSI_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-3][0-7]{2}|[abfnrtv\\'\"])")
_BRACED = re.compile(r"(\w+|[@*])(?:\[([@*]|\d{1,6})\])?(?:(:?[-=+?]|##?|%%?)(.*))?", re.DOTALL | re.ASCII)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def joined(words: list[Word]) -> Word:
    unknown = tuple(dict.fromkeys(reason for word in words for reason in word.unknown))[:20]
    marks = any(word.defaulted for word in words), any(word.is_conditional for word in words)
    return Word(" ".join(word.text for word in words), unknown, *marks)


def expand(source: str, variables: Variables, *, split: bool = True) -> list[Word]:
    """The fields that a word becomes. An assignment's value is not split."""
    fields: list[Word] = []
    current: Word | None = None
    quoted, position, size = False, 0, 0

    def append(word: Word) -> None:
        nonlocal current, size
        size += len(word.text) + 1
        if size > LONGEST_VALUE:
            raise InputError(f"a value grows past {LONGEST_VALUE:,} characters; paste the plain command")
        current = joined([current, word])._replace(text=current.text + word.text) if current else word

    def end_field() -> None:
        nonlocal current
        fields.extend([current] if current else [])
        current = None

    while part := _PART.match(source, position):
        sort, position = part.lastgroup or "", part.end()
        text = part[sort]
        if sort == "quote" and text == '"':
            quoted = not quoted
            if quoted and not re.match(r'\$(?:@|\{@\}|\{\w+\[@\]\})"', source[position : position + 200]):
                append(Word(""))
        elif sort == "quote" and not quoted:
            literal, position = _literal(source, position, ansi=text != "'")
            append(literal)
        elif sort == "escaped":
            append(Word(f"\\{text}" if quoted and text not in '$`"\\' else text))
        elif sort == "command" and (numbers := _sequence(text, variables)) is not None:
            for place, piece in enumerate([numbers] if quoted or not split else numbers.split()):
                if place:
                    end_field()
                append(Word(piece))
        elif sort == "command":
            append(Word(text, (f"{text[:80]} is a command substitution, which import never runs",)))
        elif sort in ("name", "braced", "arithmetic"):
            values = [_arithmetic(text, variables)] if sort == "arithmetic" else _parameter(text, variables)
            if not split or (quoted and "@" not in text):
                values = [joined(values)]
            for index, value in enumerate(values):
                whole = quoted or not split or value.unknown
                for place, piece in enumerate([value.text] if whole else re.split(r"\s+", value.text)):
                    if index or place:
                        end_field()
                    if piece or whole:
                        append(value._replace(text=piece))
        else:
            append(Word(text))
    end_field()
    return fields


def _sequence(command: str, variables: Variables) -> str | None:
    """What `$(seq ...)` prints, since scripts count ranks and sizes with it."""
    if not (call := _SEQ.fullmatch(command)):
        return None
    bounds = [word.text for source in call[2].split() for word in expand(source, variables)]
    if not (0 < len(bounds) <= 3 and all(re.fullmatch(r"[0-9]{1,9}", bound) for bound in bounds)):
        return None
    *start, last = map(int, bounds)
    first, step = [*start, 1, 1][:2]
    numbers = range(first, last + 1, step or 1)
    return (call[1] or "\n").join(map(str, numbers)) if len(numbers) <= _MOST_NUMBERS else None


def interpolated(text: str, variables: Variables) -> Word:
    """Text that has variables but no quoting, as in a Compose file. `$$` is a dollar sign."""
    unknown: list[str] = []

    def value_of(found: re.Match[str]) -> str:
        value = Word("$") if found[0] == "$$" else joined(_parameter(found[1] or found[2], variables))
        unknown.extend(value.unknown)
        return value.text

    text = re.sub(r"\$\$|\$\{([^{}]+)\}|\$([A-Za-z_]\w*)", value_of, text[:LONGEST_VALUE], count=200)
    return Word(text, tuple(dict.fromkeys(unknown)))


def _literal(source: str, start: int, ansi: bool) -> tuple[Word, int]:
    body = _ANSI_BODY.match(source, start) if ansi else None
    text = body[0] if body else source[start:].partition("'")[0]
    end = start + len(text) + 1
    if ansi:
        text = _ANSI_ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), text)
    if text.startswith(PLACEHOLDER):
        return Word(text[1:], (f"{text[1:]} is a placeholder",)), end
    return Word(text), end


def _parameter(expression: str, variables: Variables) -> list[Word]:
    parts = _BRACED.fullmatch(expression)
    if not parts:
        return [Word(f"${{{expression}}}", (f"${{{expression[:80]}}} is more than import can work out",))]
    name, index, operation, operand = parts.groups()
    values = variables.get("@" if name == "*" or name.isdigit() else name)
    if values is not None and name not in "@*" and index not in ("@", "*"):
        place = int(name[:6]) - 1 if name.isdigit() else int(index or 0)
        values = (values[place : place + 1] if place >= 0 else []) or None
    is_set = values is not None and (bool(joined(values).text) or ":" not in (operation or ""))
    if operation and operation[-1] in "-=" and not is_set:
        return [word._replace(defaulted=True) for word in expand(operand, variables, split=False)]
    if operation and operation[-1] == "+":
        return expand(operand, variables, split=False) if is_set else []
    if values is None and name in "@*":
        return []
    if values is None:
        return [Word(f"${name}", (f"${name} is not defined in the paste",))]
    if operation and operation[0] in "#%":
        return [_trimmed(word, operation, operand) for word in values]
    return values


def _trimmed(word: Word, operation: str, pattern: str) -> Word:
    text = word.text
    if len(text) > 500 or len(pattern) > 50 or re.search(r"[$'\"\\\[]", pattern):
        return Word(text, (f"the pattern {pattern[:50]} is more than import can work out",))
    sizes = range(len(text) + 1)
    for size in reversed(sizes) if len(operation) == 2 else sizes:
        cut = size if operation[0] == "#" else len(text) - size
        gone, kept = (text[:cut], text[cut:]) if operation[0] == "#" else (text[cut:], text[:cut])
        if fnmatchcase(gone, pattern):
            return word._replace(text=kept)
    return word


def _arithmetic(expression: str, variables: Variables) -> Word:
    unknown: list[str] = []

    def value_of(name: re.Match[str]) -> str:
        value = joined(_parameter(name[1] or name[2] or "", variables))
        unknown.extend(value.unknown)
        return value.text[:20] or "0"

    def evaluate(node: ast.expr) -> int:
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right))
        if isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _OPERATORS:
            return int(_OPERATORS[type(node.ops[0])](evaluate(node.left), evaluate(node.comparators[0])))
        if isinstance(node, ast.BoolOp):
            return int((all if isinstance(node.op, ast.And) else any)(map(evaluate, node.values)))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -evaluate(node.operand)
        raise ValueError(node)

    numbers = re.sub(r"\$\{([^{}]*)\}|\$?([A-Za-z_]\w*)", value_of, expression).strip()
    try:
        if re.fullmatch(r"[\d\s()+*/%<>=!&|-]{1,200}", numbers):
            numbers = numbers.replace("&&", " and ").replace("||", " or ")
            return Word(str(evaluate(ast.parse(numbers, mode="eval").body)))
    except (SyntaxError, ValueError, ZeroDivisionError):
        pass
    return Word(expression, tuple(unknown) or (f"$(({expression[:80]})) is more than import can work out",))
