"""The names of AITER that a build uses, read from its own code. Nothing is imported, not even torch."""

import ast
import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

_USES_AITER = re.compile(rb"(?:from|import) aiter\b|[\"']aiter\.")
_DOTTED = re.compile(r"aiter(?:\.\w+)+")

# Each dotted name, and whether a module needs it to be imported at all.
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


def names_in(source: bytes) -> Names:
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    imports = [one for node in nodes for one in _imported(node)]
    bound = {variable: value for variable, value, _ in imports}
    used: set[str | None] = {name for _, _, name in imports}
    for node in nodes:
        match node:
            case ast.Attribute():
                used.add(_dotted(node, bound))
            case ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]):
                used.add((module := _dotted(owner, bound)) and f"{module}.{name}")
            case ast.Constant(str(text)) if _DOTTED.fullmatch(text):
                used.add(text)
    statements = [one for node in tree.body for one in (node.body if isinstance(node, ast.If) else [node])]
    needed = {name for node in statements for _, _, name in _imported(node)}
    return {name: name in needed for name in used if name}


def used_by(package: Path, cache: Path | None = None) -> Names:
    """`package` is the build's `vllm` folder. Parsing takes seconds, so `cache` keeps the answer."""
    sources = list(filter(_USES_AITER.search, (file.read_bytes() for file in sorted(package.rglob("*.py")))))
    digest = hashlib.sha256(b"".join([Path(__file__).read_bytes(), *sources])).hexdigest()[:16]
    if cache and (kept := cache / f"aiter-names-{digest}.json").exists():
        return json.loads(kept.read_bytes())
    names: Names = {}
    for source in sources:
        try:
            names |= {
                name: is_needed or names.get(name, False) for name, is_needed in names_in(source).items()
            }
        except SyntaxError:  # The build's own import of that file will say so.
            continue
    if cache:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=cache, delete=False) as file:
            json.dump(names, file)
        Path(file.name).replace(kept)
    return names
