"""One of vLLM's Python files, read for its statements and for the conditions that they run under."""

import ast
import re
import warnings
from collections.abc import Iterator
from functools import cached_property
from types import CodeType
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef
_JUMPS = (ast.Return, ast.Raise, ast.Continue, ast.Break)
_WORD = re.compile(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z][a-z\d]*")


class Guard(NamedTuple):
    """A condition, and the value that it must have."""

    test: ast.expr
    wanted: bool


def name_of(node: ast.AST) -> str:
    """`c` for `a.b.c` and for `a.b.c()`."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
        case ast.Call(function):
            return name_of(function)
    return ""


def words_in(text: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(text)}


def is_inert(statement: ast.AST) -> bool:
    """A docstring, `...` or `pass`."""
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass)


def first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def span(statement: ast.stmt) -> range:
    return range(first_line(statement), (statement.end_lineno or 0) + 1)


def own_lines(statement: ast.stmt) -> range:
    """Without the lines of the statements inside it."""
    inner = (first_line(node) for node in ast.walk(statement) if isinstance(node, ast.stmt))
    end = next((line for line in inner if line > statement.lineno), span(statement).stop)
    return range(first_line(statement), end)


def _lines_of(code: CodeType) -> Iterator[int]:
    yield from (line for *_, line in code.co_lines() if line)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _lines_of(inner)


class Source:
    def __init__(self, file: str, text: str) -> None:
        """Raises SyntaxError."""
        self.file, self.text = file, text
        with warnings.catch_warnings(action="ignore"):
            self.tree = ast.parse(text, file)

    @cached_property
    def with_bytecode(self) -> set[int]:
        """The lines that a trace can show. Raises SyntaxError, for what only the compiler refuses."""
        with warnings.catch_warnings(action="ignore"):
            return set(_lines_of(compile(self.tree, self.file, "exec", dont_inherit=True)))

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @cached_property
    def statements(self) -> dict[int, ast.stmt]:
        """The innermost one at each line."""
        found = (node for node in ast.walk(self.tree) if isinstance(node, ast.stmt))
        return {line: statement for statement in found for line in span(statement)}

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node, and then all that it lies in."""
        yield node
        while node in self.parents:
            yield (node := self.parents[node])

    def function_of(self, node: ast.AST) -> Function | None:
        """The innermost; the node itself if it is one."""
        return next((one for one in self.around(node) if isinstance(one, Function)), None)

    def scope_of(self, node: ast.AST) -> str:
        """Such as `RocmPlatform.get_attn_backend_cls`. Empty at the top of the file."""
        names = [one.name for one in self.around(node) if isinstance(one, Function | ast.ClassDef)]
        return ".".join(reversed(names))

    def is_in_kernel(self, node: ast.AST) -> bool:
        functions = (one for one in self.around(node) if isinstance(one, Function))
        return any(name_of(mark) == "jit" for one in functions for mark in one.decorator_list)

    def neighbours(self, node: ast.AST) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """The statements before it in its block, and those after it."""
        for _, block in ast.iter_fields(self.parents.get(node, node)) if isinstance(node, ast.stmt) else ():
            if isinstance(block, list) and node in block:
                return block[: block.index(node)], block[block.index(node) + 1 :]
        return [], []

    def own_guards(self, node: ast.AST) -> Iterator[Guard]:
        """What must hold to get from the start of its parent to the node."""
        for earlier in self.neighbours(node)[0]:
            if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], _JUMPS):
                yield Guard(earlier.test, False)
        parent = self.parents.get(node)
        if isinstance(parent, ast.If) and node is not parent.test:
            yield Guard(parent.test, node in parent.body)
        elif isinstance(parent, ast.IfExp) and node is not parent.test:
            yield Guard(parent.test, node is parent.body)

    def guards(self, node: ast.AST) -> list[Guard]:
        return [guard for one in self.around(node) for guard in self.own_guards(one)]
