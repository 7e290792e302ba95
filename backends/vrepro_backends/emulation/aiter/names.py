"""The names of AITER that a build uses, read from its own code. Nothing is imported, not even torch."""

import ast
import contextlib
import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

# A pattern that starts with plain text is found twenty times sooner.
_USES_AITER = re.compile(rb"aiter(?:(?<=from aiter)\b|(?<=import aiter)\b|(?<=[\"']aiter)\.)")
_DOTTED = re.compile(r"aiter(?:\.\w+)+")


# Each dotted name, and whether the build needs it. It asks for the others with `try` or `hasattr`.
Names = dict[str, bool]


def _dotted(node: ast.AST, bound: dict[str, str]) -> str | None:
    if isinstance(node, ast.Name):
        return bound.get(node.id)
    owner = _dotted(node.value, bound) if isinstance(node, ast.Attribute) else None
    return f"{owner}.{node.attr}" if owner and isinstance(node, ast.Attribute) else None


def _imported(node: ast.AST) -> Iterator[tuple[str, str, str]]:
    """For each name of AITER that the statement imports: the variable, what it is bound to, and the name."""
    if isinstance(node, ast.ImportFrom) and not node.level and f"{node.module}.".startswith("aiter."):
        for alias in node.names:
            yield alias.asname or alias.name, f"{node.module}.{alias.name}", f"{node.module}.{alias.name}"
    elif isinstance(node, ast.Import):
        for alias in node.names:
            if f"{alias.name}.".startswith("aiter."):
                yield alias.asname or "aiter", alias.name if alias.asname else "aiter", alias.name


def _uses(tree: ast.Module) -> Iterator[tuple[str | None, bool]]:
    nodes = list(ast.walk(tree))
    tried = {one for node in nodes if isinstance(node, ast.Try) and node.handlers for one in node.body}
    bound: dict[str, str] = {}
    is_sure: set[str] = set()
    for node in nodes:
        for variable, value, name in _imported(node):
            bound[variable] = value
            if node not in tried:
                is_sure.add(value)
            yield name, node not in tried
    sure = {variable: value for variable, value in bound.items() if value in is_sure}
    for node in nodes:
        match node:
            case ast.Attribute():
                yield _dotted(node, bound), bool(_dotted(node, sure))
            case ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]):
                yield (module := _dotted(owner, bound)) and f"{module}.{name}", False
            case ast.Constant(str(text)) if _DOTTED.fullmatch(text):
                yield text, True


def _uses_in(source: bytes, cache: Path | None) -> list[tuple[str, bool]]:
    digest = hashlib.sha256(Path(__file__).read_bytes() + source).hexdigest()[:32]
    if cache and (kept := cache / f"aiter-names-{digest}.json").exists():
        return json.loads(kept.read_bytes())
    uses = []
    with contextlib.suppress(SyntaxError):  # The build's own import of that file will say so.
        uses = [(name, is_needed) for name, is_needed in _uses(ast.parse(source)) if name]
    if cache:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=cache, delete=False) as file:
            json.dump(uses, file)
        Path(file.name).replace(kept)
    return uses


def used_by(package: Path, cache: Path | None = None) -> Names:
    """`package` is the build's `vllm` folder. Parsing takes seconds, so `cache` keeps each file's answer."""
    names: Names = {}
    for source in filter(_USES_AITER.search, (file.read_bytes() for file in sorted(package.rglob("*.py")))):
        for name, is_needed in _uses_in(source, cache):
            names[name] = is_needed or names.get(name, False)
    return names
