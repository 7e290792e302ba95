"""The ways to a line: the blocks around it, the calls of its function, and the calls of those callers."""

import ast
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import filterfalse, islice, takewhile

from vrepro.search.gate.checkout import Checkout
from vrepro.search.gate.index import Entry, marks_of
from vrepro.search.gate.platforms import is_named_for_others, is_shut_off
from vrepro.search.lines.changed import Line, line_at
from vrepro.search.lines.source import Function, Guard, Source, is_inert, name_of, own_lines

_MOST_FILES = 12  # A name that more files hold, such as `forward`, does not tell who calls this function.
_MOST_CALLERS, _DEEPEST, _MOST_ROUTES = 4, 4, 8


@dataclass(frozen=True)
class Stage:
    """A block on the way to a line."""

    source: Source
    scope: str
    marks: frozenset[int]
    """Lines that run if the way through this block is taken."""
    is_old: bool
    """The base has one of them, so the index can tell."""
    guards: tuple[Guard, ...]
    """What must hold to get here from the next stage."""
    names: frozenset[str]
    """Those that its function reads."""


Route = tuple[Stage, ...]
"""The line's own block comes first."""


def nearest(route: Route, entry: Entry) -> int:
    """The place of the first stage that this run got to; the route's length if there is none."""
    return next((at for at, stage in enumerate(route) if entry.count(stage.marks)), len(route))


def reaches(route: Route, entry: Entry) -> bool | None:
    """None if the whole route is new code."""
    known = next((at for at, stage in enumerate(route) if stage.is_old), None)
    if entry.count(route[0].marks):
        return True
    return None if known is None else nearest(route[: known + 1], entry) <= known


def _goes_on(statement: ast.stmt) -> bool:
    return not any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(statement))


def _defined(text: str) -> set[str]:
    return set(re.findall(r"(?m)^ *(?:async )?(?:def|class) (\w+)", text))


class Routes:
    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout
        self.within, self.whole = cache(self._within), cache(self._whole)
        self._callers, self.in_forward = cache(self._find_callers), cache(self._in_forward)

    def _in_forward(self, source: Source) -> set[int]:
        """The marks of the lines that only a forward pass through this file runs."""
        marks = marks_of(source.file, source.text)
        functions = (one for one in source.parents if isinstance(one, Function) and "forward" in one.name)
        return {marks[statement.lineno] for function in functions for statement in function.body}

    def _stages(self, source: Source, node: ast.AST) -> Iterator[Stage]:
        """As far as the top of its function."""
        marks = marks_of(source.file, source.text)
        old = set(marks_of(source.file, self._checkout.text_in_base(source.file)))
        guards: list[Guard] = []
        names = frozenset(map(name_of, ast.walk(source.function_of(node) or node)))
        for one in source.around(node):
            if isinstance(one, Function) and one is not node:
                return
            guards += source.own_guards(one)
            if isinstance(one, ast.stmt):
                before, after = source.neighbours(one)
                alike = [*islice(takewhile(_goes_on, reversed(before)), 3), one, *after[:3]]
                # A `def` or a docstring has run at import, whether the function was called or not.
                here = frozenset(
                    marks[line]
                    for other in alike
                    for line in own_lines(other)
                    if line in source.with_bytecode
                )
                yield Stage(source, source.scope_of(one), here, bool(here & old), tuple(guards), names)
                guards = []

    def _old_start(self, line: Line) -> int:
        """The first line of the function's body in the base; 0 if it is new."""
        with contextlib.suppress(SyntaxError):
            old, scope = (
                Source(line.file, self._checkout.text_in_base(line.file)),
                line.source.scope_of(line.statement),
            )
            for one in old.parents:
                if isinstance(one, Function) and old.scope_of(one) == scope:
                    return next((statement.lineno for statement in one.body if not is_inert(statement)), 0)
        return 0

    def _within(self, line: Line) -> Route:
        is_signature = line.statement is line.function
        start = line.source.statements[min(line.witnesses)] if is_signature else line.statement
        own, *outer = self._stages(line.source, start)
        if (
            not own.is_old
            and line.function
            and (old := self._old_start(line) if is_signature else line.replaces)
        ):
            was = marks_of(line.file, self._checkout.text_in_base(line.file))[old]
            own = replace(own, marks=own.marks | {was}, is_old=True)
        return own, *outer

    def _find_callers(self, source: Source, function: Function) -> list[tuple[Source, ast.AST]]:
        owner, names = source.parents[function], [function.name]
        is_common = (
            function.name.startswith("__") or len(self._checkout.mentioning(function.name)) > _MOST_FILES
        )
        if isinstance(owner, ast.ClassDef) and is_common:
            names = [owner.name] if function.name.startswith("__") else [function.name, owner.name]
        found: list[tuple[Source, ast.AST]] = []
        for name in names:  # It grows: a custom op is called by the name that it is registered under.
            for user, node in self._checkout.uses(name, source.file, _MOST_FILES):
                keywords = getattr(user.parents.get(user.parents[node]), "keywords", ())
                ops = [str(getattr(one.value, "value", "")) for one in keywords if one.arg == "op_name"]
                names += [op for op in ops if op not in names]
                is_other = is_named_for_others(user.file) or is_shut_off(user, node)
                if not ops and not is_other and user.function_of(node) not in (None, function):
                    found.append((user, node))
        return found

    def _outward(
        self, source: Source, function: Function | None, seen: tuple[Function, ...]
    ) -> Iterator[Route]:
        callers = self._callers(source, function) if function and len(seen) < _DEEPEST else []
        callers = [(user, node) for user, node in callers if user.function_of(node) not in seen]
        for user, node in callers[:_MOST_CALLERS]:
            assert function
            stages = tuple(self._stages(user, node))
            further = self._outward(user, user.function_of(node), (*seen, function))
            yield from (stages + rest for rest in islice(further, _MOST_ROUTES // min(len(callers), 4)))
        if not callers:
            yield ()

    def _whole(self, line: Line) -> list[Route]:
        return [self.within(line) + rest for rest in self._outward(line.source, line.function, ())]

    def launches(self, source: Source, kernel: Function, depth: int = 0) -> Iterator[Line]:
        """The lines that launch a Triton kernel, or one that calls it."""
        for user, node in self._callers(source, kernel)[:_MOST_CALLERS]:
            if not user.is_in_kernel(node):
                yield from filter(None, [line_at(user, getattr(node, "lineno", 0))])
            elif depth < _DEEPEST and (caller := user.function_of(node)):
                yield from self.launches(user, caller, depth + 1)
        # A kernel that is a method is launched by a call of its object.
        for method in owner.body if isinstance(owner := source.parents[kernel], ast.ClassDef) else ():
            if isinstance(method, Function) and method.name == "__call__":
                yield from filter(None, [line_at(source, method.lineno)])

    def readers(self, line: Line) -> Iterator[Line]:
        """Lines in functions that read what this line sets at import, such as a constant."""
        match line.statement:
            case ast.Assign([target]) | ast.AnnAssign(target) if name := name_of(target):
                for user, node in self._checkout.uses(name, line.file, 0):
                    if user.function_of(node) and not is_shut_off(user, node) and not user.is_in_kernel(node):
                        yield from filter(None, [line_at(user, node.lineno)])

    def calls(self, line: Line) -> Iterator[Line]:
        """Lines that call the function of this one."""
        for user, node in self._callers(line.source, line.function)[:_MOST_CALLERS] if line.function else ():
            yield from filter(None, [line_at(user, getattr(node, "lineno", 0))])

    def stale_uses(self) -> Iterator[Line]:
        """Lines that still name a function, class or module which the diff took away."""
        checkout = self._checkout
        names = {
            name for before, after in checkout.texts.values() for name in _defined(before) - _defined(after)
        }
        gone = (
            file for file in checkout.changed if file.endswith(".py") and not (checkout.root / file).exists()
        )
        names |= {file.removesuffix(".py").replace("/", ".") for file in gone if file.startswith("vllm/")}
        for name in sorted(names):
            files = checkout.mentioning(name)
            if len(files) > _MOST_FILES or any(name in _defined(checkout.text(file)) for file in files):
                continue
            word = re.compile(rf"(?<![\w'\"]){re.escape(name)}\b")
            for source in map(checkout.source, filterfalse(is_named_for_others, files)):
                numbers = (
                    at
                    for at, text in enumerate(source.text.split("\n"), 1)
                    if word.search(text.partition("#")[0])
                )
                lines = filter(None, (line_at(source, number) for number in numbers))
                yield from islice((one for one in lines if not is_shut_off(source, one.statement)), 2)
