"""Decide `[ ... ]`, `[[ ... ]]` and `case` patterns as bash would. None means that the paste cannot tell."""

import operator
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from vrepro.importer.words import Word

Truth = bool | None

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = (*_NUMERIC, "=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef")
_LONGEST_PATTERN, _MOST_WORDS = 200, 200
# Anchors, alternatives and one repeated class: no stranger's pattern of this shape can run for long.
_SIMPLE_REGEX = re.compile(r"\^?(?:\[[\w-]+\][+*]|\([\w|-]*\)|[\w|/-]*)\$?")


def any_of(truths: Iterable[Truth]) -> Truth:
    found = set(truths)
    return True if True in found else None if None in found else False


def all_of(truths: Iterable[Truth]) -> Truth:
    return negated(any_of(map(negated, truths)))


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def fits(value: Word, pattern: Word, source: str) -> Truth:
    """`source` is the pattern as written: quotes make it literal."""
    if source == "*":
        return True
    if value.unknown or pattern.unknown or len(pattern.text) > _LONGEST_PATTERN or "(" in source:
        return None
    has_wildcard = re.search(r"[*?\[]", re.sub(r"\"[^\"]*\"|'[^']*'", "", source))
    return fnmatchcase(value.text, pattern.text) if has_wildcard else value.text == pattern.text


class Test:
    """The words between the brackets, as written. The grammar's own tree gets their precedence wrong."""

    def __init__(
        self, sources: list[str], value_of: Callable[[str], Word], *, is_double: bool, names: Iterable[str]
    ) -> None:
        self._rest, self._value_of, self._is_double, self._names = sources[::-1], value_of, is_double, names

    def truth(self) -> Truth:
        if len(self._rest) > _MOST_WORDS:
            return None
        truth = self._either()
        return None if self._rest else truth

    def _took(self, *words: str) -> bool:
        return bool(self._rest and self._rest[-1] in words and self._rest.pop())

    def _either(self) -> Truth:
        truths = [self._both()]
        while self._took("||", "-o"):
            truths.append(self._both())
        return any_of(truths)

    def _both(self) -> Truth:
        truths = [self._one()]
        while self._took("&&", "-a"):
            truths.append(self._one())
        return all_of(truths)

    def _one(self) -> Truth:
        if self._took("!"):
            return negated(self._one())
        if self._took("(", "\\("):
            truth = self._either()
            return truth if self._took(")", "\\)") else None
        if not self._rest:
            return False
        first = self._rest.pop()
        if len(self._rest) > 1 and self._rest[-1] in _BINARY:
            return self._compare(self._value_of(first), self._rest.pop(), self._rest.pop())
        sign, source = (
            (first, self._rest.pop()) if re.fullmatch(r"-\w", first) and self._rest else ("-n", first)
        )
        if sign == "-v":
            return source in self._names
        value = self._value_of(source)
        if value.unknown:
            return None
        if sign in ("-n", "-z"):
            return bool(value.text) == (sign == "-n")
        return None if value.text else False  # a question about the reporter's files

    def _compare(self, left: Word, sign: str, source: str) -> Truth:
        right = self._value_of(source)
        if left.unknown or right.unknown:
            return None
        if sign in _NUMERIC:
            texts = [word.text.strip() or ("0" if self._is_double else "") for word in (left, right)]
            if all(re.fullmatch(r"-?[0-9]{1,18}", text) for text in texts):
                return _NUMERIC[sign](*map(int, texts))
            return None if self._is_double else False  # `[` reports an error, which counts as false
        if sign in ("=", "==", "!="):
            is_equal = fits(left, right, source) if self._is_double else left.text == right.text
            return negated(is_equal) if sign == "!=" else is_equal
        if sign == "=~" and len(left.text) <= _LONGEST_PATTERN and _SIMPLE_REGEX.fullmatch(right.text):
            try:
                return bool(re.search(right.text, left.text))
            except re.error:
                return False
        return None
