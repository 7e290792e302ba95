"""An engine that Python starts, as in `LLM(...)`, or whose settings a log prints. Parsed, never run."""

import ast
import contextlib
import re
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

from vrepro.importer.launchers import Invocation, Invocations
from vrepro.importer.options import as_arguments
from vrepro.importer.words import Word

_ENGINES = ("LLM", "EngineArgs", "AsyncEngineArgs")
_STATEMENT = re.compile(
    rf"\s*(?:[A-Za-z_][\w.]*(?:: [\w\[\], |]+)? ?= ?\S|os\.environ[\[.]"
    rf"|(?:return |(?:\w+\.)?)(?:{'|'.join(_ENGINES)})\()"
)
_PROMPT = re.compile(r"^(?:>>>|\.\.\.|In \[\d+\]:|>) ")
_NON_DEFAULT = re.compile(r"non-default args: (\{.*\})")
_ENUM = re.compile(r"<\w+\.(\w+): [^<>]*>")
_ENGINE_CONFIG = re.compile(r"Initializing an? (?:V\d )?LLM engine \(.*?\) with config: (model=.*)")
_SETTING = re.compile(r"(?:^|, )(\w+)=(?:torch\.)?'?([\w./@+-]+)'?(?=,|$)")
# That line holds resolved values too; only these can be handed back as flags.
_SETTINGS = (
    *("model", "dtype", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("enforce_eager", "kv_cache_dtype", "trust_remote_code", "max_seq_len"),
)
_LONGEST_STATEMENT, _MOST_LINES, _MOST_PARSES, _MOST_VALUES = 20_000, 80, 3000, 20_000


class _UnknownError(Exception):
    pass


def _parsed_all(source: str) -> list[ast.stmt]:
    with (
        contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        return ast.parse(source[:_LONGEST_STATEMENT]).body
    return []


def _parsed(source: str) -> ast.stmt | None:
    return next(iter(_parsed_all(source)), None)


class _Values:
    def __init__(self) -> None:
        self.names: dict[str, Any] = {}
        self._count = 0

    def of(self, node: ast.expr) -> Any:
        """A `Word` stands for what cannot be told."""
        try:
            return self._evaluate(node)
        except (_UnknownError, TypeError, RecursionError):
            return Word("?", (f"the Python value in column {node.col_offset + 1} is worked out as it runs",))

    def keywords(self, call: ast.Call) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for keyword in call.keywords:
            value = self.of(keyword.value)
            if isinstance(value, Word):
                value = Word("?", (f"{keyword.arg or '**'}= is worked out as the Python runs",))
            found |= (
                value if not keyword.arg and isinstance(value, dict) else {keyword.arg or "keywords": value}
            )
        return found

    def _evaluate(self, node: ast.expr | None) -> Any:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise _UnknownError
        match node:
            case ast.Constant(value=str() | int() | float() | None as value):
                return value
            case ast.Name(id=name) if name in self.names:
                value, size = self.names[name]
                self._count += size  # names that hold names could grow without bound
                if not isinstance(value, Word):
                    return value
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                return [self._evaluate(item) for item in items]
            case ast.Dict(keys=keys, values=values):
                return {
                    self._evaluate(key): self._evaluate(item) for key, item in zip(keys, values, strict=True)
                }
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self._evaluate(operand)
            case ast.BinOp(left=left, op=ast.Mult() | ast.Add() as sign, right=right):
                sides = self._evaluate(left), self._evaluate(right)
                if all(isinstance(side, int) and abs(side) < 1 << 50 for side in sides):
                    return sides[0] * sides[1] if isinstance(sign, ast.Mult) else sides[0] + sides[1]
            case ast.Attribute(value=ast.Name(id=owner), attr=name) if owner == "torch" or name.isupper():
                return name  # a dtype, or a member of an enum
            case ast.Call(func=ast.Name(id=name), args=[]) if name == "dict" or name.endswith("Config"):
                return {keyword.arg: self._evaluate(keyword.value) for keyword in node.keywords}
        raise _UnknownError

    def assign(self, name: str, node: ast.expr) -> None:
        before = self._count
        self.names[name] = self.of(node), self._count - before


def _statements(lines: list[str]) -> Iterator[tuple[int, ast.stmt]]:
    """Assignments and calls, one at a time, so that prose between them does no harm."""
    lines, index, parses = [_PROMPT.sub("", line) for line in lines], 0, 0
    while index < len(lines) and parses < _MOST_PARSES:
        start, index = index, index + 1
        in_a_traceback = start and lines[start - 1].lstrip().startswith('File "')
        if in_a_traceback or not _STATEMENT.match(lines[start][:300]):
            continue
        for end in range(index, min(start + _MOST_LINES, len(lines)) + 1):
            source = "\n".join(lines[start:end])
            if len(source) > _LONGEST_STATEMENT:
                break
            if sum(map(source.count, "([{")) <= sum(map(source.count, ")]}")):
                parses += 1
                if statement := _parsed(textwrap.dedent(source).lstrip()):
                    yield start + 1, statement
                    index = end
                break


def read_python(lines: list[str], environment: dict[str, Word], launches: Invocations) -> None:
    if not any("LLM(" in line or "EngineArgs(" in line for line in lines):
        return
    values, environment = _Values(), dict(environment)
    inline = [(line, one) for line, code in launches.inline_python.items() for one in _parsed_all(code)]
    for line, statement in inline or _statements(lines):
        match statement:
            case ast.Assign(
                targets=[ast.Subscript(value=ast.Attribute(attr="environ"), slice=key)], value=node
            ):
                environment |= _variables(
                    {values.of(key): values.of(node)} if isinstance(key, ast.Constant) else {}
                )
            case ast.Expr(ast.Call(func=ast.Attribute(value=ast.Attribute(attr="environ")), args=arguments)):
                given = [values.of(argument) for argument in arguments]
                environment |= _variables({str(given[0]): given[1]} if given[1:] else next(iter(given), {}))
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=node)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as node)
            ):
                values.assign(name, node)
        for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
            if getattr(call.func, "id", getattr(call.func, "attr", "")) in _ENGINES and (
                call.args or call.keywords
            ):
                settings = ({"model": values.of(call.args[0])} if call.args else {}) | values.keywords(call)
                launches.keep_secrets(environment)
                launches.found.append(
                    Invocation(line, "serve", as_arguments(settings), dict(environment), None)
                )
                launches.notes.append(
                    f"line {line}: the Python runs offline; the scenario starts a server with its settings, "
                    "and leaves out its prompts and sampling parameters"
                )


def _variables(pairs: Any) -> dict[str, Word]:
    items = pairs.items() if isinstance(pairs, dict) else ()
    return {str(name): value if isinstance(value, Word) else Word(str(value)) for name, value in items}


def read_log(lines: list[str], environment: dict[str, Word], launches: Invocations) -> None:
    """From the line `non-default args:`, or else from the engine's line of settings."""
    stated = [
        (line, found[1])
        for line, text in enumerate(lines, 1)
        if (found := _NON_DEFAULT.search(text[:50_000]))
    ]
    for line, text in stated[:20]:
        match _parsed(_ENUM.sub(r"'\1'", text)):
            case ast.Expr(ast.Dict(keys=keys, values=nodes)):
                values = _Values()
                settings = {
                    str(values.of(key)): values.of(node) for key, node in zip(keys, nodes, strict=True) if key
                }
                _from_log(line, _as_given(settings, line, launches), environment, launches)
    for line, text in enumerate(() if any(one.program == "serve" for one in launches.found) else lines, 1):
        if found := _ENGINE_CONFIG.search(text[:50_000]):
            settings = {name: value for name, value in _SETTING.findall(found[1])[::-1] if name in _SETTINGS}
            settings = {
                name: value == "True" or value
                for name, value in reversed(settings.items())
                if value not in ("False", "auto", "1")
            }
            settings["max_model_len"] = settings.pop("max_seq_len", None)
            launches.notes.append(f"line {line}: only the main flags can be told from the engine's settings")
            return _from_log(line, settings, environment, launches)
    return None


def _as_given(settings: dict[str, Any], line: int, launches: Invocations) -> dict[str, Any]:
    if lost := [name for name, value in settings.items() if isinstance(value, Word)]:
        launches.notes.append(
            f"line {line}: left out, since the log does not spell them out: {', '.join(lost)}"
        )
    kept = {name: _without_empty(value) for name, value in settings.items() if name not in lost}
    return {"model": kept.pop("model_tag", None)} | kept


def _without_empty(value: Any) -> Any:
    """A log prints a config whole, and vLLM refuses some of its own unset fields."""
    if not isinstance(value, dict):
        return value
    kept = {key: _without_empty(item) for key, item in value.items()}
    return {key: item for key, item in kept.items() if item not in (None, "", [], {})} or None


def _from_log(
    line: int, settings: dict[str, Any], environment: dict[str, Word], launches: Invocations
) -> None:
    launches.found.append(Invocation(line, "serve", as_arguments(settings), environment, None))
    launches.notes.append(
        f"line {line}: the flags come from the log, which does not show the server's variables"
    )
