"""Prints, as JSON, what of the build the emulation cannot serve. None of the build is imported."""

import ast
import json
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from vrepro_backends.bundled.plugin import PATCHES as BUNDLED_PATCHES
from vrepro_backends.patching import Patch

from .aiter import names, package
from .config import config
from .patches.manifest import MANIFEST
from .rows import Support
from .vllm_ops import library, schemas


def _bound(statements: list[ast.stmt]) -> Iterator[tuple[str, ast.AST]]:
    """The names that a module's or a class's body binds, also under `if` and `try`."""
    for node in statements:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name, node
            case ast.Import() | ast.ImportFrom():
                yield from ((alias.asname or alias.name, node) for alias in node.names)
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                yield name, node
            case ast.If() | ast.Try() | ast.With():
                inner = (getattr(one, "body", []) for one in getattr(node, "handlers", []))
                yield from _bound([*node.body, *getattr(node, "orelse", []), *sum(inner, [])])  # noqa: RUF017


def _has_target(patch: Patch, file: Path, source: str) -> bool:
    """`source` is all of the build's."""
    outer, _, member = patch.name.partition(".")
    found = dict(_bound(ast.parse(file.read_bytes()).body)).get(outer)
    if not (member and isinstance(found, ast.ClassDef)):
        return bool(found) or not outer
    return member in dict(_bound(found.body)) or (bool(found.bases) and f"def {member}(" in source)


def _patches(vllm: Path, source: str) -> dict[str, list[str]]:
    broken, unused = set[str](), set[str]()
    for patch in (*(one for section in MANIFEST for one in section.patches), *BUNDLED_PATCHES):
        top, *path = patch.module.split(".")
        place = vllm.joinpath(*path)
        file = place / "__init__.py" if place.is_dir() else place.with_suffix(".py")
        if top == "vllm" and not (file.exists() and _has_target(patch, file, source)):
            (broken if file.exists() and not patch.versions else unused).add(patch.target)
    return {"broken_patches": sorted(broken), "unused_patches": sorted(unused)}


def _aiter(vllm: Path) -> dict[str, list[str]]:
    used = names.used_by(vllm)
    rows = {name: package.row_for(name) for name in used}
    # Modules, and the members of a type, need no row of their own.
    owners = {name.rpartition(".")[0] for name in used}
    types = tuple(f"{name}." for name, row in rows.items() if row and row.support is Support.CONSTANT)
    leaves = {name: row for name, row in rows.items() if name not in owners and not package.is_module(name)}
    lacking = [name for name, row in leaves.items() if not row and not name.startswith(types)]
    return {
        "aiter_without_rows": sorted(lacking),
        "aiter_without_values": sorted(
            n for n, row in leaves.items() if row and row.support is Support.SHAPES
        ),
    }


def _ops(source: str) -> dict[str, list[str]]:
    called = set(re.findall(r"torch\.ops\.(\w+\.\w+)", source))
    faked = set(re.findall(r"""register_fake\(\s*["'](\w+)::(\w+)""", source))
    without_shapes, without_values = set(), set()
    for namespace, schema in schemas.declarations(Path(config().op_sources or "")):
        name = schema.partition("(")[0]
        if f"{namespace}.{name}" in called:
            row, returns = library.ROWS.get(name), not re.search(r"->\s*\(\)\s*$", schema)
            if returns and not row and (namespace, name) not in faked:
                without_shapes.add(f"{namespace}.{name}")
            elif not (row and row.support is Support.VALUES):
                without_values.add(f"{namespace}.{name}")
    return {"ops_without_shapes": sorted(without_shapes), "ops_without_values": sorted(without_values)}


def main() -> None:
    spec = find_spec("vllm")
    assert spec and spec.origin
    vllm = Path(spec.origin).parent
    source = "\n".join(file.read_text(errors="replace") for file in vllm.rglob("*.py"))
    print(json.dumps(_patches(vllm, source) | _aiter(vllm) | _ops(source)))


if __name__ == "__main__":
    main()
