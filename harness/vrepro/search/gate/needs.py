"""What each changed line calls for: a dry run, the compiler's passes, or a miniature that computes values."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from vrepro.search.gate.conditions import SERVERS, effects_named_in
from vrepro.search.gate.routes import Routes
from vrepro.search.gate.setups import COMPILE, DRY, MINI
from vrepro.search.lines.changed import Line, line_at
from vrepro.search.lines.source import name_of

_MOST_STAND_INS = 2
_FAR_FROM_TENSORS = re.compile(
    r"vllm/(entrypoints|benchmarks|tool_parsers|reasoning|usage|profiler|tracing|logg\w+|v1/metrics)\b"
)
_IMPORTS_AND_CHECKS = (ast.Import, ast.ImportFrom, ast.Assert, ast.Raise)


@dataclass(frozen=True)
class Need:
    """A line, and the profile that it should run in. Any profile meets a need of `dry`."""

    line: Line
    profile: str
    is_fallback: bool = False
    """It asks only to enter a function, in case no set-up gets to the changed line there."""
    is_optional: bool = False
    """It is met if the index knows a set-up for it, and is worth no guess."""


def _needs_compiler(line: Line) -> bool:
    """A compiler pass, or the shape rule that torch.compile traces in place of an op."""
    is_pass = line.file.startswith("vllm/compilation/") and "graph" not in line.file.rpartition("/")[2]
    return is_pass or bool(line.function and line.function.name.endswith("_fake"))


def needs_two_servers(line: Line) -> bool:
    """It moves the KV cache between servers, which only a miniature does."""
    return SERVERS in effects_named_in(line.file)


def _first_profile(line: Line) -> str:
    guards = line.source.guards(line.statement)
    if _needs_compiler(line) or any(wanted and name_of(test) == "is_compiling" for test, wanted in guards):
        return COMPILE
    return MINI if needs_two_servers(line) else DRY


def may_change_values(line: Line) -> bool:
    statement = line.statement
    logs = isinstance(statement, ast.Expr) and ast.unparse(statement).startswith("logger.")
    is_inert = logs or isinstance(statement, _IMPORTS_AND_CHECKS) or _FAR_FROM_TENSORS.match(line.file)
    return bool(line.function) and not is_inert and not _needs_compiler(line)


def handles_an_error(line: Line) -> bool:
    """No healthy set-up gets there, so none is looked for."""
    source, statement = line.source, line.statement
    if statement is line.function:
        return False
    last = [statement, *source.neighbours(statement)[1]][-1]
    refuses = isinstance(last, ast.Raise) and source.parents[statement] is not line.function
    is_message = isinstance(statement, ast.Assert) and line.number > (statement.test.end_lineno or 0)
    is_handler = isinstance(statement, ast.Try) and line.number > statement.lineno
    in_handler = any(isinstance(node, ast.ExceptHandler) for node in source.around(statement))
    return refuses or is_message or is_handler or in_handler


def _needs_of(line: Line, routes: Routes) -> Iterator[Need]:
    if line.function and line.source.is_in_kernel(line.function):
        # A dry run compiles the kernels that it launches, and a miniature interprets them.
        launches = islice(routes.launches(line.source, line.function), _MOST_STAND_INS)
        yield from (Need(launch, profile) for launch in launches for profile in (COMPILE, MINI))
        return
    yield Need(line, profile := _first_profile(line))
    if line.function and (entry := line_at(line.source, line.function.lineno)):
        yield Need(entry, profile, is_fallback=True)
    if may_change_values(line):
        yield Need(line, MINI)
    if line.statement is line.function:  # A caller may not fit the new signature.
        yield from (Need(call, DRY, is_optional=True) for call in routes.calls(line))
    if not line.function:  # Every import runs a constant's line, which tests nothing.
        for reader in islice(routes.readers(line), _MOST_STAND_INS):
            yield from _needs_of(reader, routes)


def needs_of(lines: Iterable[Line], routes: Routes) -> list[Need]:
    return list(dict.fromkeys(need for line in lines for need in _needs_of(line, routes)))
